//! The head's users and groups, through the C library's name service, and so from LDAP too.

use std::{
    collections::BTreeMap,
    ffi::CString,
    sync::{Arc, Mutex},
    time::Duration,
};

use nix::unistd::{Group, Uid, User, getgrouplist};
use remuda_client::lock;
use remuda_common::{
    base::ids::{GroupName, UserName},
    job::{directories::check_shareable, spec::Identity},
    policy::Groups,
};
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout},
};

use crate::util::unavailable::Unavailable;

const FRESH_FOR: Duration = Duration::from_secs(10);
const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_KEPT: usize = 100_000;
/// A server that hangs keeps each of these threads.
static LOOKUPS: Semaphore = Semaphore::const_new(16);

pub(crate) struct Person {
    pub identity: Identity,
    pub groups: Groups,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Key {
    Name(UserName),
    Uid(u32),
}

type Found = Option<Arc<Person>>;

#[derive(Default)]
pub(crate) struct Directory(Mutex<BTreeMap<Key, (Instant, Found)>>);

/// This blocks.
pub(crate) fn look_up(key: &Key) -> anyhow::Result<Option<Person>> {
    let found = match key {
        Key::Name(name) => User::from_name(name.as_str())?,
        Key::Uid(uid) => User::from_uid(Uid::from_raw(*uid))?,
    };
    let Some((name, user)) = found.and_then(|user| Some((user.name.parse().ok()?, user))) else {
        return Ok(None);
    };
    let mut groups = Groups::new();
    for gid in getgrouplist(&CString::new(user.name)?, user.gid)? {
        let names =
            Group::from_gid(gid)?.map(|group| group.name).into_iter().chain([gid.to_string()]);
        groups.extend(names.filter_map(|name| name.parse().ok()));
    }
    let home = Some(user.dir).filter(|home| check_shareable(home).is_ok());
    Ok(Some(Person {
        identity: Identity { name, uid: user.uid.as_raw(), gid: user.gid.as_raw(), home },
        groups,
    }))
}

async fn ask<T: Send + 'static>(
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> Result<T, Unavailable> {
    let answer = timeout(TIMEOUT, async {
        let turn = LOOKUPS.acquire().await?;
        tokio::task::spawn_blocking(move || (work(), turn).0).await?
    });
    let answer = answer.await.unwrap_or_else(|late| Err(late.into()));
    answer.map_err(|error| Unavailable(format!("the head's name service does not answer: {error}")))
}

pub(crate) async fn unknown_groups(
    mut groups: Vec<GroupName>,
) -> Result<Vec<GroupName>, Unavailable> {
    let is_unknown = |group: &GroupName| {
        group.as_str().parse::<u32>().is_err()
            && matches!(Group::from_name(group.as_str()), Ok(None))
    };
    ask(move || Ok(groups.extract_if(.., |group| is_unknown(group)).collect())).await
}

impl Directory {
    fn with<T>(&self, work: impl FnOnce(&mut BTreeMap<Key, (Instant, Found)>) -> T) -> T {
        work(&mut lock(&self.0))
    }

    /// While the name service fails, its last answer holds.
    pub async fn find(&self, key: Key) -> Result<Found, Unavailable> {
        let known = self.with(|all| all.get(&key).cloned());
        if let Some((_, Some(person))) = known.clone().filter(|(at, _)| at.elapsed() < FRESH_FOR) {
            return Ok(Some(person));
        }
        let asked = key.clone();
        let found = ask(move || Ok(look_up(&asked)?.map(Arc::new))).await;
        let found = found.or_else(|error| known.map(|(_, found)| found).ok_or(error))?;
        self.with(|all| {
            if all.len() >= MAX_KEPT {
                all.clear();
            }
            all.insert(key, (Instant::now(), found.clone()));
        });
        Ok(found)
    }

    /// A namesake with another uid is someone else.
    pub async fn same_as(&self, name: &UserName, uid: u32) -> Result<Found, Unavailable> {
        Ok(self.find(Key::Name(name.clone())).await?.filter(|person| person.identity.uid == uid))
    }
}
