//! What users write: host lists, `soft` sizes and settings.
#![no_main]

use brood_fuzz::model::{Settings, WorldId, expand_range, parse_hosts, soft_sizes};

libfuzzer_sys::fuzz_target!(|text: &[u8]| {
    if let Ok(hosts) = parse_hosts(text, &expand_range) {
        assert!(!hosts.is_empty() && hosts.iter().all(|host| host.count != Some(0)));
    }
    if let Ok(sizes) = soft_sizes(text, 20) {
        assert!(sizes.is_sorted() && sizes[0] >= 1 && sizes[sizes.len() - 1] <= 20);
    }
    let _ = Settings::default().read_file(text);
    let _ = Settings::default().read_variables(|_| Some(String::from_utf8_lossy(text).into()));
    let _ = WorldId::from_namespace(text);
});
