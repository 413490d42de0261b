//! Has the C compiler compare these declarations with the headers that pkg-config finds.

use super::*;
use std::mem::offset_of;
use std::process::Command;

/// Claims in C that a type has our size, and that these fields have our offsets and sizes.
macro_rules! layout {
    ($name:ident $(: $($field:ident),*)?) => {{
        let name = stringify!($name);
        let size = format!("sizeof({name}) == {}", size_of::<$name>());
        [size].into_iter().chain(fields!($name: $($($field),*)?))
    }};
}

macro_rules! fields {
    ($name:ident: $($field:ident),*) => {
        [$(field(stringify!($name), stringify!($field), offset_of!($name, $field), |it: &$name| &it.$field)),*]
    };
}

fn field<S, F>(name: &str, field: &str, offset: usize, _: fn(&S) -> &F) -> String {
    let (field, size) = (field.trim_end_matches('_'), size_of::<F>());
    format!("offsetof({name}, {field}) == {offset} && sizeof((({name} *)0)->{field}) == {size}")
}

fn claims() -> Vec<String> {
    let constant = |(name, value): &(&str, &dyn std::fmt::Debug)| match format!("{value:?}") {
        text if text.starts_with('"') => format!("!strcmp({name}, {text})"),
        number => format!("({name}) == {number}"),
    };
    let mut claims: Vec<_> = constants::ALL.iter().map(constant).collect();
    claims.extend(layout!(pmix_data_range_t));
    claims.extend(layout!(pmix_group_operation_t));
    claims.extend(layout!(pmix_proc_t: nspace, rank));
    claims.extend(layout!(pmix_byte_object_t: bytes, size));
    claims.extend(layout!(pmix_envar_t: envar, value, separator));
    claims.extend(layout!(pmix_data_array_t: type_, size, array));
    claims.extend(
        layout!(pmix_data_buffer_t: base_ptr, pack_ptr, unpack_ptr, bytes_allocated, bytes_used),
    );
    claims.extend(layout!(pmix_value_t: type_, data));
    claims.extend(layout!(pmix_info_t: key, flags, value));
    claims.extend(layout!(pmix_pdata_t: proc_, key, value));
    claims.extend(layout!(pmix_app_t: cmd, argv, env, cwd, maxprocs, info, ninfo));
    claims.extend(fields!(pmix_server_module_t: client_connected, client_finalized, abort));
    claims.extend(fields!(pmix_server_module_t: fence_nb, direct_modex, publish, lookup));
    claims.extend(fields!(pmix_server_module_t: unpublish, spawn, connect, disconnect, log, group));
    claims.extend(fields!(pmix_server_module_t: notify_event));
    claims
}

fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

#[test]
fn the_declarations_agree_with_the_headers_of_libpmix() {
    let checks = claims().into_iter().map(|claim| format!("if (!({claim})) puts({claim:?});\n"));
    let headers = ["stddef", "stdio", "string", "strings", "pmix_server"];
    let includes = headers.map(|name| format!("#include <{name}.h>\n")).concat();
    let directory = tempfile::tempdir().unwrap();
    let (source, program) = (directory.path().join("check.c"), directory.path().join("check"));
    let text = format!("{includes}int main(void) {{\n{}}}\n", checks.collect::<String>());
    std::fs::write(&source, text).unwrap();

    let flags = output_of(Command::new("pkg-config").args(["--cflags", "pmix"]));
    output_of(
        Command::new("cc").args(flags.split_whitespace()).arg(source).arg("-o").arg(&program),
    );
    assert_eq!(output_of(&mut Command::new(program)), "", "these claims are false");
}
