//! The signals of Linux.

words!(Signal {
    Term = "TERM",
    Int = "INT",
    Hup = "HUP",
    Quit = "QUIT",
    Usr1 = "USR1",
    Usr2 = "USR2",
});

/// The name of a Linux signal, without `SIG`. Real-time signals have none.
pub fn signal_name(number: u8) -> Option<&'static str> {
    const NAMES: [&str; 31] = [
        "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2",
        "PIPE", "ALRM", "TERM", "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG",
        "XCPU", "XFSZ", "VTALRM", "PROF", "WINCH", "IO", "PWR", "SYS",
    ];
    NAMES.get(usize::from(number).checked_sub(1)?).copied()
}
