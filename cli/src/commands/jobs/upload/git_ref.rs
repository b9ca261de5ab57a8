//! Pins a job's git ref to a commit, so that every task and every attempt runs the same code.

use std::{process::Stdio, time::Duration};

use remuda_common::{
    base::error::{UserError, quoted},
    job::files::Git,
};
use tokio::{process::Command, time::timeout};

use crate::output;

const GIT_TIMEOUT: Duration = Duration::from_secs(15);

/// The output of `git ls-remote` for one name, or `None` if the repository cannot be read from here.
async fn list_refs(url: &str, name: &str) -> Option<String> {
    let mut command = Command::new("git");
    command
        .args(["ls-remote", "--", url, name, &format!("{name}^{{}}")])
        .env("GIT_TERMINAL_PROMPT", "0")
        .stdin(Stdio::null())
        .kill_on_drop(true);
    match timeout(GIT_TIMEOUT, command.output()).await {
        Ok(Ok(output)) if output.status.success() => {
            Some(String::from_utf8_lossy(&output.stdout).into_owned())
        }
        _ => None,
    }
}

/// Resolves a name in git's own order. `NAME^{}` is the commit that an annotated tag points to.
fn find_commit(refs: &str, name: &str) -> Option<String> {
    let candidates = [
        format!("{name}^{{}}"),
        name.to_owned(),
        format!("refs/tags/{name}^{{}}"),
        format!("refs/tags/{name}"),
        format!("refs/heads/{name}"),
    ];
    for candidate in candidates {
        for line in refs.lines() {
            if let Some((commit, full_name)) = line.split_once('\t')
                && full_name == candidate
            {
                return Some(commit.to_owned());
            }
        }
    }
    None
}

/// Sets `git.commit` if the ref can be resolved. This fails only on a ref that is certainly wrong, since
/// the nodes may be able to read a repository that this machine cannot.
pub async fn pin(git: &mut Git) -> Result<(), UserError> {
    let name = git.reference.clone().unwrap_or_else(|| "HEAD".to_owned());
    let refs = list_refs(&git.url, &name).await;
    git.commit = refs.as_deref().and_then(|refs| find_commit(refs, &name));

    let may_be_commit = name.len() >= 4 && name.chars().all(|c| c.is_ascii_hexdigit());
    if git.commit.is_some() || may_be_commit {
        return Ok(());
    }
    if refs.is_some() {
        return Err(UserError::new(format!("{git} has no branch or tag {}", quoted(&name))));
    }
    output::note(format_args!(
        "{git} cannot be read from here, so each attempt takes {name} as it is then"
    ));
    Ok(())
}
