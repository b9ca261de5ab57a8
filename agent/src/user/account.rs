//! A job's user, as this node knows them.

use std::{
    ffi::CString,
    fs::{self, File},
    io,
    path::Path,
};

use nix::{
    sched::{CloneFlags, unshare},
    sys::stat::{Mode, umask},
    unistd::{Gid, Group, Uid, User, fchdir, getgrouplist, setfsgid, setfsuid},
};
use remuda_common::job::spec::Identity;

/// A user with their groups on this node.
pub struct Account<'a> {
    identity: &'a Identity,
    /// The groups are looked up at each start, so a revoked group is gone from the next job.
    pub groups: Vec<Gid>,
}

/// The contents of a container's /etc/passwd and /etc/group.
pub struct AccountFiles {
    pub passwd: String,
    pub group: String,
}

impl<'a> Account<'a> {
    pub fn look_up(identity: &'a Identity) -> io::Result<Self> {
        let gid = Gid::from_raw(identity.gid);
        let groups = match User::from_uid(Uid::from_raw(identity.uid))? {
            Some(local) => getgrouplist(&CString::new(local.name)?, gid)?,
            None => vec![gid],
        };
        Ok(Self { identity, groups })
    }

    pub fn runs_the_agent(&self) -> bool {
        nix::unistd::geteuid().as_raw() == self.identity.uid
    }

    /// The user's own lines come first, so that they win over others with the same name or id.
    pub fn files(&self, home: &Path, has_image: bool) -> io::Result<AccountFiles> {
        let Identity { name, uid, gid, .. } = self.identity;
        let shell = if has_image { "/bin/sh" } else { "/bin/bash" };
        let mut passwd = format!("{name}:x:{uid}:{gid}::{}:{shell}\n", home.display());
        let mut group = String::new();
        for &gid in &self.groups {
            let group_name = match Group::from_gid(gid)? {
                Some(known) => known.name,
                None => name.to_string(),
            };
            group += &format!("{group_name}:x:{gid}:{name}\n");
        }
        if has_image {
            passwd += "root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n";
            group += "root:x:0:\nnogroup:x:65534:\n";
        } else {
            passwd += &String::from_utf8_lossy(&fs::read("/etc/passwd")?);
            group += &String::from_utf8_lossy(&fs::read("/etc/group")?);
        }
        Ok(AccountFiles { passwd, group })
    }

    /// Runs `work` with the user's file permissions.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> io::Result<T> {
        if self.runs_the_agent() {
            return Ok(work());
        }
        self.on_new_thread(|| Ok(work()))
    }

    /// Runs `work` with the user's file permissions, and with `directory` as its working directory.
    /// The user need not be able to reach that directory by its path.
    pub fn run_in<T: Send>(
        &self,
        directory: &File,
        work: impl FnOnce() -> T + Send,
    ) -> io::Result<T> {
        self.on_new_thread(|| {
            unshare(CloneFlags::CLONE_FS)?;
            fchdir(directory)?;
            Ok(work())
        })
    }

    /// Makes a directory and its parents, as the user's `mkdir -p` would. The outer error is the
    /// node's, and the inner error is the user's.
    pub fn make_directories(
        &self,
        directory: &Path,
        mask: Option<u32>,
    ) -> io::Result<io::Result<()>> {
        self.on_new_thread(|| {
            if let Some(mask) = mask {
                unshare(CloneFlags::CLONE_FS)?;
                umask(Mode::from_bits_truncate(mask));
            }
            Ok(fs::create_dir_all(directory))
        })
    }

    /// The thread ends with the work, so that no other work inherits the user's ids.
    fn on_new_thread<T: Send>(&self, work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
        let as_user = || {
            if !self.runs_the_agent() {
                self.take_file_permissions()?;
            }
            work()
        };
        std::thread::scope(|scope| scope.spawn(as_user).join())
            .map_err(|_| io::Error::other("the thread that acted as the user panicked"))?
    }

    fn take_file_permissions(&self) -> io::Result<()> {
        // The C library's setgroups would change every thread of the agent.
        let groups = self.groups.iter().map(|gid| rustix::thread::Gid::from_raw(gid.as_raw()));
        rustix::thread::set_thread_groups(&groups.collect::<Vec<_>>())?;
        let uid = Uid::from_raw(self.identity.uid);
        let gid = Gid::from_raw(self.identity.gid);
        setfsgid(gid);
        setfsuid(uid);
        // These calls report no failure, only the id that was in force before.
        if (setfsuid(uid), setfsgid(gid)) != (uid, gid) {
            return Err(io::Error::other(format!("cannot act as uid {uid}")));
        }
        Ok(())
    }
}
