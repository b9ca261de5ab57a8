//! `uninstall`: removes every role that this machine has. It shows its plan, and asks before it acts.

mod installation;
mod plan;
mod removal;

use std::io;

use remuda_agent::node::uninstall::{InstalledNode, unmount_procfs};
use remuda_common::base::{error::UserError, text::counted};

use self::{installation::Installation, plan::Plan};
use super::act_as_root;
use crate::{
    local::paths::Paths,
    output::{self, Format},
};

#[derive(clap::Args)]
pub struct Args {
    /// Do not ask for confirmation
    #[arg(short, long)]
    yes: bool,
    /// Only show what would be removed
    #[arg(long)]
    dry_run: bool,
    /// Go on even if jobs are running. Those on this machine are killed
    #[arg(long)]
    force: bool,
    /// Also delete the data that may exist nowhere else: a head's jobs, logs, stored files and keys, and the results that a node keeps
    #[arg(long)]
    delete_data: bool,
    #[command(flatten)]
    format: Format,
}

/// Fails if the plan would end or abandon any job, unless the admin has allowed that.
fn require_idle(plan: &Plan, args: &Args) -> Result<(), UserError> {
    if args.force {
        return Ok(());
    }
    if let Some(error) = &plan.docker_error {
        return Err(UserError::new(format!("cannot tell whether jobs are running here: {error}"))
            .hint("start Docker, or give `--force` to leave any containers and images behind"));
    }
    if plan.running_tasks > 0 {
        let tasks = counted(plan.running_tasks, "task");
        return Err(UserError::new(format!("this node is running {tasks}"))
            .hint("run `remuda drain NODE --wait` first, or give `--force` to kill them"));
    }
    if plan.running_jobs > 0 {
        let jobs = counted(plan.running_jobs, "job");
        return Err(UserError::new(format!(
            "this is the only head of a cluster that is running {jobs}"
        ))
        .hint("drain the nodes first, or give `--force` to leave those jobs with no head"));
    }
    Ok(())
}

fn confirm() -> anyhow::Result<()> {
    output::to_stderr("Remove remuda from this machine? Type `yes` to go on.");
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    if ["y", "yes"].contains(&answer.trim().to_lowercase().as_str()) {
        return Ok(());
    }
    Err(UserError::new("nothing was removed").hint("in a script, give `--yes`").into())
}

async fn remove_from_docker(
    node: &InstalledNode,
    plan: &Plan,
    paths: &Paths,
) -> anyhow::Result<()> {
    for container in node.containers().await? {
        node.remove_container(&container).await?;
    }
    // Under `REMUDA_ROOT`, a trial may be that of another installation on the machine.
    if !paths.has_custom_root {
        node.remove_trials().await?;
    }
    for image in &plan.images {
        if !node.remove_image(image).await? {
            let names = image.names.join(", ");
            output::note(format_args!("left the image {names}, which a container uses"));
        }
    }
    Ok(())
}

/// Says what only the admin can do.
fn print_next_steps(installation: &Installation) {
    for name in &installation.machine_names {
        output::note(format_args!("on a head, run `remuda node remove {name}`"));
    }
    if installation.has_other_heads {
        output::note("on another head, run `remuda head remove` for this one");
    }
    output::note(
        "remuda is uninstalled; to remove the program too, run `apt purge remuda` or delete the binary",
    );
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    act_as_root("uninstall")?;
    let installation = Installation::find()?;
    let plan = Plan::new(&installation, args.delete_data).await?;
    args.format.print(&plan, Plan::describe)?;
    if plan.is_empty() || args.dry_run {
        return Ok(());
    }
    require_idle(&plan, &args)?;
    if installation.systemd.is_none() {
        installation.require_stopped()?;
    }
    if !args.yes {
        confirm()?;
        // A job may have started while the question was open.
        require_idle(&Plan::new(&installation, args.delete_data).await?, &args)?;
    }

    if let Some(systemd) = &installation.systemd {
        systemd.remove_services()?;
    }
    installation.require_stopped()?;
    // The services may have written more data before they stopped.
    let plan = Plan::new(&installation, args.delete_data).await?;
    if let Some(node) = &installation.node {
        if plan.docker_error.is_none() {
            remove_from_docker(node, &plan, &installation.paths).await?;
        }
        node.unmount()?;
    }
    // Under `REMUDA_ROOT`, other installations on the machine may need this mount.
    if !installation.paths.has_custom_root {
        unmount_procfs()?;
    }
    removal::remove_files(&plan)?;
    print_next_steps(&installation);
    Ok(())
}
