//! A PMI-2 body under a correct length, which random bytes would seldom have.
#![no_main]

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    brood_fuzz::check_pmi(&[format!("{:<6}", body.len()).as_bytes(), body].concat());
});
