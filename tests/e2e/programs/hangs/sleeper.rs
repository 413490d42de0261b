#[inline(never)]
fn rest() {
    std::thread::sleep(std::time::Duration::MAX); // @rest
}

fn main() {
    rest();
}
