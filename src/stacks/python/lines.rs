//! CPython's tables from instructions to lines, of which there have been three kinds.

/// The line of the instruction `at` bytes into code that starts on line `first`.
pub fn find(minor: u8, table: &[u8], first: i64, at: u64) -> Option<i64> {
    match minor {
        ..=9 => Some(by_starts(table, first, at)),
        10 => by_lengths(table, first, at),
        _ => by_locations(table, first, at),
    }
}

/// Pairs of a step in bytes to where a line starts, and a step in lines.
fn by_starts(table: &[u8], mut line: i64, at: u64) -> i64 {
    let mut start = 0;
    for pair in table.chunks_exact(2) {
        start += u64::from(pair[0]);
        if start > at {
            break;
        }
        line += i64::from(pair[1] as i8);
    }
    line
}

/// Pairs of a length in bytes and a step in lines, where -128 stands for no line.
fn by_lengths(table: &[u8], mut line: i64, at: u64) -> Option<i64> {
    let mut end = 0;
    for pair in table.chunks_exact(2) {
        let step = Some(pair[1] as i8).filter(|&step| step != i8::MIN);
        line += i64::from(step.unwrap_or(0));
        end += u64::from(pair[0]);
        if at < end {
            return step.map(|_| line);
        }
    }
    None
}

/// Entries of which only the first byte has its top bit set. That byte holds the entry's form, and
/// its length in instructions.
fn by_locations(table: &[u8], mut line: i64, at: u64) -> Option<i64> {
    const NO_LINE: u8 = 15;
    let mut end = 0;
    for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
        let form = entry[0] >> 3 & 15;
        line += match form {
            10..=12 => i64::from(form - 10),
            13 | 14 => signed_number(&entry[1..]),
            _ => 0,
        };
        end += 2 * u64::from((entry[0] & 7) + 1);
        if at < end {
            return (form != NO_LINE).then_some(line);
        }
    }
    None
}

/// Six bits to a byte, the lowest first, with a seventh to say that more follow. The lowest bit of
/// all is the sign.
fn signed_number(bytes: &[u8]) -> i64 {
    let length = bytes.iter().take(5).take_while(|&byte| byte & 64 != 0).count() + 1;
    let digits = bytes.iter().take(length).rev();
    let number = digits.fold(0, |number, byte| number << 6 | i64::from(byte & 63));
    if number & 1 == 1 { -(number >> 1) } else { number >> 1 }
}
