//! Whether a Firecracker program was built with its seccomp filters.
//!
//! The build compiles them to BPF and embeds the instructions as they are. The real filters trap
//! every call that they do not list. A debug build, or one for a target without filters (any with
//! glibc), embeds filters that allow everything. Those are installed too, so a running VMM's
//! `Seccomp: 2` does not tell the two apart.

/// How each filter starts: load the architecture, and compare it.
const PROLOGUE: [u8; 10] = [0x20, 0, 0, 0, 4, 0, 0, 0, 0x15, 0];
/// `ret SECCOMP_RET_TRAP`.
const TRAP: [u8; 8] = [0x06, 0, 0, 0, 0, 0, 0x03, 0];
/// The loads, masks, jumps and returns that libseccomp emits.
const OPCODES: [u8; 8] = [0x20, 0x54, 0x05, 0x15, 0x25, 0x35, 0x45, 0x06];

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Filters {
    Enforcing,
    Empty,
    NotFound,
}

pub(super) fn filters_in(program: &[u8]) -> Filters {
    let traps = |start: usize| {
        let instructions = program[start..].as_chunks().0.iter();
        instructions
            .take_while(|[opcode, high, ..]: &&[u8; 8]| *high == 0 && OPCODES.contains(opcode))
            .any(|instruction| *instruction == TRAP)
    };
    match memchr::memmem::find_iter(program, &PROLOGUE).map(traps).max() {
        Some(true) => Filters::Enforcing,
        Some(false) => Filters::Empty,
        None => Filters::NotFound,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_trap_within_a_filter_counts() {
        let start = hex::decode("2000000004000000150000043e0000c0").unwrap();
        let allow = hex::decode("060000000000ff7f").unwrap();
        let verdict = |parts: &[&[u8]]| filters_in(&parts.concat());
        assert_eq!(verdict(&[b"odd", &start, &allow, &TRAP]), Filters::Enforcing);
        assert_eq!(verdict(&[&start, &allow, b"any text", &TRAP]), Filters::Empty);
        assert_eq!(verdict(&[&TRAP]), Filters::NotFound);
    }
}
