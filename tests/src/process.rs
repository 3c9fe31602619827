//! Signals and the process table, without `unsafe` or tools beyond the shell.

use std::process::Command;

/// Sends a signal, named as in `INT`, to a process that the caller started.
pub fn signal(pid: u32, name: &str) {
    Command::new("sh").args(["-c", &format!("kill -{name} {pid} 2>/dev/null")]).status().unwrap();
}

/// `command`, started by `sh -c script`, where it is `"$@"`.
pub fn through_shell(script: &str, command: &Command) -> Command {
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", script, "sh"]).arg(command.get_program()).args(command.get_args());
    shell.env_clear().envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    if let Some(folder) = command.get_current_dir() {
        shell.current_dir(folder);
    }
    shell
}

#[cfg(target_os = "linux")]
pub fn is_alive(pid: u32) -> bool {
    living_parent(pid).is_some()
}

#[cfg(target_os = "linux")]
pub fn children(parent: u32) -> Vec<u32> {
    let entries = std::fs::read_dir("/proc").unwrap();
    let pids = entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    pids.filter(|pid| living_parent(*pid) == Some(parent)).collect()
}

/// The parent of `pid`, unless it has exited. A container may never reap its orphans.
#[cfg(target_os = "linux")]
fn living_parent(pid: u32) -> Option<u32> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    fields.next().filter(|state| !["Z", "X"].contains(state))?;
    fields.next()?.parse().ok()
}
