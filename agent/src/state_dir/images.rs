//! Records of the images that remuda has pulled: when each was last used, and who may use it.

use std::{
    fs,
    io::{self, Write},
    path::PathBuf,
    time::SystemTime,
};

use remuda_client::files::if_present;
use remuda_common::job::bundle::Digest;

use super::entries_by_age;

/// The records, by image id. An image that the admin has put on the node has none.
#[derive(Clone)]
pub struct ImageRecords {
    pub(super) pulled: PathBuf,
    pub(super) private: PathBuf,
}

impl ImageRecords {
    /// Whether a job may run an image that is on the node without pulling it again. `login` is the
    /// digest of the job's login at the image's registry, if it has one.
    pub fn may_use(&self, id: &str, login: Option<Digest>) -> io::Result<bool> {
        let allowed_logins = self.private.join(id);
        match login {
            _ if !allowed_logins.try_exists()? => Ok(true),
            Some(login) => allowed_logins.join(login.to_string()).try_exists(),
            None => Ok(false),
        }
    }

    /// A pull with a login shows that this login may use the image. A pull without one shows that
    /// everybody may.
    pub fn record_access(&self, id: &str, login: Option<Digest>) -> io::Result<()> {
        let allowed_logins = self.private.join(id);
        if let Some(login) = login {
            fs::create_dir_all(allowed_logins.join(login.to_string()))
        } else {
            if_present(fs::remove_dir_all(allowed_logins)).map(drop)
        }
    }

    /// Records that remuda has brought this name of an image to the node.
    pub fn record_new_name(&self, id: &str, name: &str) -> io::Result<()> {
        let opened = fs::File::options().append(true).create(true).open(self.pulled.join(id));
        match if_present(opened)? {
            Some(mut record) => writeln!(record, "{name}"),
            None => Ok(()),
        }
    }

    /// Marks an image as just used, if remuda pulled it.
    pub fn record_use(&self, id: &str) -> io::Result<()> {
        match if_present(fs::File::options().append(true).open(self.pulled.join(id)))? {
            Some(record) => record.set_modified(SystemTime::now()),
            None => Ok(()),
        }
    }

    /// The ids of the pulled images, least recently used first.
    pub fn least_recently_used(&self) -> io::Result<Vec<String>> {
        let records = entries_by_age(&self.pulled)?;
        let ids = records.iter().filter_map(|(_, path)| path.file_name());
        Ok(ids.map(|id| id.to_string_lossy().into_owned()).collect())
    }

    /// The names of an image that remuda has brought to the node.
    pub fn names(&self, id: &str) -> io::Result<Vec<String>> {
        let record = if_present(fs::read_to_string(self.pulled.join(id)))?.unwrap_or_default();
        Ok(record.lines().map(str::to_owned).collect())
    }

    pub fn forget(&self, id: &str) -> io::Result<()> {
        if_present(fs::remove_file(self.pulled.join(id))).map(drop)
    }
}
