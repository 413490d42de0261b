//! A rank's raw stream, seeded with PMI-1.
#![no_main]

libfuzzer_sys::fuzz_target!(|stream: &[u8]| brood_fuzz::check_pmi(stream));
