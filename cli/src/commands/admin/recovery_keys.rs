//! `recovery-key`: the keys that backups are encrypted to. A private half is never sent anywhere.

use std::{
    fs::File,
    io::Write,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use anyhow::Context;
use remuda_client::{Client, files::PRIVATE, routes};
use remuda_common::{
    api::keys::{ChallengeRequest, RecoveryKey, RecoveryKeyProof},
    base::error::UserError,
};
use remuda_coordinator::auth::age_keys::PrivateKey;

use crate::{
    client,
    local::{files, paths::Paths},
    output::{self, Format},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a new key, and write it to a file. This needs no cluster. A file from `age-keygen` works as well
    Create {
        /// The file to write, or `-` for standard output
        file: PathBuf,
    },
    /// Prove that you hold a key, and have backups encrypted to it. The cluster gets only its public half
    Add {
        /// The key's file, or `-` for standard input
        file: PathBuf,
    },
    /// Prove that you still hold a key that backups are encrypted to
    Check {
        /// The key's file, or `-` for standard input
        file: PathBuf,
    },
    /// List the keys that backups are encrypted to
    List(Format),
    /// Stop encrypting backups to a key. It still opens the backups that were taken before
    Remove {
        /// The id of the key, from `remuda recovery-key list`
        id: String,
    },
}

fn is_standard_stream(file: &Path) -> bool {
    file == Path::new("-")
}

/// A key that is kept on a head is lost or stolen together with the head, which is when it matters.
fn refuse_file_on_head(file: &Path, hint: &str) -> Result<(), UserError> {
    if is_standard_stream(file) || !Paths::find().coordinator_file.exists() {
        return Ok(());
    }
    Err(UserError::new("this machine is a head, and a recovery key must be kept off the heads")
        .hint(format!("on the machine that is to keep the key, run {hint}")))
}

fn create(file: &Path) -> anyhow::Result<()> {
    refuse_file_on_head(file, "this, or `ssh HEAD remuda recovery-key create - > FILE`")?;
    let key = PrivateKey::generate();
    if is_standard_stream(file) {
        output::print(key.to_file().trim_end())?;
    } else {
        // An existing file may be the only key to earlier backups.
        let mut output =
            File::options().write(true).create_new(true).mode(PRIVATE).open(file).map_err(
                |error| UserError::new(format!("cannot create {}: {error}", file.display())),
            )?;
        output.write_all(key.to_file().as_bytes())?;
        output.sync_all()?;
    }
    output::note(format_args!(
        "this is recovery key {}; keep a copy somewhere safe, and then run `remuda recovery-key add`",
        key.public().id()
    ));
    Ok(())
}

/// Reads the one key in a file. `verb` is the subcommand.
fn read_one_key(file: &Path, verb: &str) -> Result<PrivateKey, UserError> {
    refuse_file_on_head(file, &format!("this, or `ssh HEAD remuda recovery-key {verb} - < FILE`"))?;
    let [key] = <[PrivateKey; 1]>::try_from(files::read_private_keys(file)?).map_err(|_| {
        UserError::new("it holds several keys; give one at a time").at(file.display())
    })?;
    Ok(key)
}

/// Answers the cluster's challenge for a key, which adds the key if it is new.
async fn prove(client: &Client, key: &PrivateKey) -> anyhow::Result<RecoveryKey> {
    let public_key = key.public().to_string();
    let request = ChallengeRequest { public_key: public_key.clone() };
    let challenge = client.call(routes::recovery_key_challenge(&request)).await?;
    let answer = key.decrypt(&challenge.ciphertext).context("cannot read the challenge")?;
    Ok(client.call(routes::add_recovery_key(&RecoveryKeyProof { public_key, answer })).await?)
}

async fn check(client: &Client, key: &PrivateKey) -> anyhow::Result<()> {
    let id = key.public().id();
    if client.call(routes::list_recovery_keys()).await?.iter().all(|known| known.id != id) {
        return Err(UserError::new(format!("backups are NOT encrypted to {id}"))
            .hint("`remuda recovery-key list` has the keys that are set, and `add` adds this one")
            .into());
    }
    prove(client, key).await?;
    output::note(format_args!("you hold {id}, and backups are encrypted to it"));
    Ok(())
}

fn table(keys: &[RecoveryKey]) -> String {
    let rows = keys.iter().map(|key| {
        [
            key.id.clone(),
            key.added_by.to_string(),
            format!("{:#}", key.added_at),
            format!("{:#}", key.proved_at),
        ]
    });
    output::table(["ID", "ADDED BY", "ADDED", "LAST PROVED"], rows)
}

pub async fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Create { file } => create(&file)?,
        Command::Add { file } => {
            let key = prove(&client::from_login()?, &read_one_key(&file, "add")?).await?;
            output::note(format_args!("backups are encrypted to {} from now on", key.id));
        }
        Command::Check { file } => {
            check(&client::from_login()?, &read_one_key(&file, "check")?).await?;
        }
        Command::List(format) => {
            let keys = client::from_login()?.call(routes::list_recovery_keys()).await?;
            format.print(keys.as_slice(), table)?;
        }
        Command::Remove { id } => {
            let client = client::from_login()?;
            client.send(routes::remove_recovery_key(&id)).await?;
            output::note(format_args!("{id} is removed, and still opens the earlier backups"));
            if client.call(routes::list_recovery_keys()).await?.is_empty() {
                output::note("no backup can be taken until you add another key");
            }
        }
    }
    Ok(())
}
