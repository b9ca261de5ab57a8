//! The head's users and groups, through the C library's name service, and so from LDAP too.

use std::{
    collections::BTreeMap,
    ffi::CString,
    sync::{Arc, Mutex},
    time::Duration,
};

use nix::unistd::{Gid, Group, Uid, User, getgrouplist};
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

const CACHE_LIFETIME: Duration = Duration::from_secs(5);
const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_CACHED: usize = 100_000;
/// Limits the concurrent look-ups, because each holds a thread for as long as an LDAP server hangs.
static LOOKUPS: Semaphore = Semaphore::const_new(16);

/// An account in the name service.
pub(crate) struct Person {
    pub identity: Identity,
    pub groups: Groups,
    /// A checksum of the full name and the home, which differ between two people who have had one
    /// name and one uid.
    pub fingerprint: u32,
}

/// What the name service has under one user's name and uid.
#[derive(Default)]
pub(crate) struct Sighting {
    /// The account that has both the name and the uid.
    pub person: Found,
    /// Whether an account has the name with another uid.
    pub is_name_taken: bool,
    /// The account that has the uid under another name.
    pub uid_owner: Option<UserName>,
}

/// How old an answer of the name service may be.
#[derive(Clone, Copy)]
pub(crate) enum Freshness {
    /// See [`NameService::find`].
    Cached,
    Fresh,
}

/// What an account is looked up by.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Key {
    Name(UserName),
    Uid(u32),
}

/// The result of a look-up: `None` if the name service has no such account.
type Found = Option<Arc<Person>>;

#[derive(Clone)]
struct CacheEntry {
    at: Instant,
    found: Found,
}

/// Looks accounts up, and caches the results.
#[derive(Default)]
pub(crate) struct NameService {
    cache: Mutex<BTreeMap<Key, CacheEntry>>,
    /// Why the latest check of the accounts did not trust the name service, if it did not.
    trouble: Mutex<Option<String>>,
}

/// Asks the name service directly, without the cache. This blocks.
pub(crate) fn look_up(key: &Key) -> anyhow::Result<Option<Person>> {
    let found = match key {
        Key::Name(name) => User::from_name(name.as_str())?,
        Key::Uid(uid) => User::from_uid(Uid::from_raw(*uid))?,
    };
    let Some(user) = found else { return Ok(None) };
    let Ok(name) = user.name.parse() else { return Ok(None) };
    // The policy may give a group by its name or by its number, so both are listed.
    let mut groups = Groups::new();
    for gid in getgrouplist(&CString::new(user.name)?, user.gid)? {
        if let Some(group) = Group::from_gid(gid)? {
            groups.extend(group.name.parse().ok());
        }
        groups.extend(gid.to_string().parse().ok());
    }
    let fingerprint = crc32fast::hash(
        &[user.gecos.as_bytes_with_nul(), user.dir.as_os_str().as_encoded_bytes()].concat(),
    );
    let home = Some(user.dir).filter(|home| check_shareable(home).is_ok());
    Ok(Some(Person {
        identity: Identity { name, uid: user.uid.as_raw(), gid: user.gid.as_raw(), home },
        groups,
        fingerprint,
    }))
}

/// Runs a blocking look-up on a thread, with a timeout.
async fn run_lookup<T: Send + 'static>(
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> Result<T, Unavailable> {
    let lookup = async {
        let permit = LOOKUPS.acquire().await?;
        let thread = tokio::task::spawn_blocking(move || {
            // The thread keeps the permit even after the caller has timed out.
            let _permit = permit;
            work()
        });
        thread.await?
    };
    let result = timeout(TIMEOUT, lookup).await.unwrap_or_else(|elapsed| Err(elapsed.into()));
    result.map_err(|error| Unavailable(format!("the head's name service does not answer: {error}")))
}

/// The groups among `groups` that the name service does not know. A number always counts as known.
pub(crate) async fn unknown_groups(
    mut groups: Vec<GroupName>,
) -> Result<Vec<GroupName>, Unavailable> {
    let is_unknown = |group: &GroupName| {
        group.as_str().parse::<u32>().is_err()
            && matches!(Group::from_name(group.as_str()), Ok(None))
    };
    run_lookup(move || Ok(groups.extract_if(.., |group| is_unknown(group)).collect())).await
}

/// Whether the name service has every one of `groups`, be it given by name or by number.
pub(crate) async fn has_all_groups(groups: Vec<GroupName>) -> Result<bool, Unavailable> {
    let exists = |group: &GroupName| {
        let found = match group.as_str().parse() {
            Ok(gid) => Group::from_gid(Gid::from_raw(gid)),
            Err(_) => Group::from_name(group.as_str()),
        };
        matches!(found, Ok(Some(_)))
    };
    run_lookup(move || Ok(groups.iter().all(exists))).await
}

impl NameService {
    /// Finds an account. While the name service fails, its last answer is used, however old.
    pub async fn find(&self, key: Key) -> Result<Found, Unavailable> {
        let cached = lock(&self.cache).get(&key).cloned();
        // A missing account is looked up again each time, so a new one works at once.
        if let Some(CacheEntry { at, found: Some(person) }) = &cached
            && at.elapsed() < CACHE_LIFETIME
        {
            return Ok(Some(person.clone()));
        }
        match self.refresh(key.clone()).await {
            Ok(found) => Ok(found),
            Err(error) => {
                let found = cached.ok_or(error)?.found;
                self.remember(key, found.clone());
                Ok(found)
            }
        }
    }

    /// Asks the name service itself, and caches its answer.
    async fn refresh(&self, key: Key) -> Result<Found, Unavailable> {
        let wanted = key.clone();
        let found = run_lookup(move || Ok(look_up(&wanted)?.map(Arc::new))).await?;
        self.remember(key, found.clone());
        Ok(found)
    }

    fn remember(&self, key: Key, found: Found) {
        let mut cache = lock(&self.cache);
        if cache.len() >= MAX_CACHED {
            cache.clear();
        }
        cache.insert(key, CacheEntry { at: Instant::now(), found });
    }

    /// Finds out who has a user's name, and who has their uid.
    pub async fn sight(
        &self,
        Identity { name, uid, .. }: &Identity,
        freshness: Freshness,
    ) -> Result<Sighting, Unavailable> {
        let named = self.get(Key::Name(name.clone()), freshness).await?;
        if named.as_ref().is_some_and(|person| person.identity.uid == *uid) {
            return Ok(Sighting { person: named, ..Sighting::default() });
        }
        let owner = self.get(Key::Uid(*uid), freshness).await?;
        let uid_owner = owner.map(|owner| owner.identity.name.clone());
        Ok(Sighting { person: None, is_name_taken: named.is_some(), uid_owner })
    }

    async fn get(&self, key: Key, freshness: Freshness) -> Result<Found, Unavailable> {
        match freshness {
            Freshness::Cached => self.find(key).await,
            Freshness::Fresh => self.refresh(key).await,
        }
    }

    /// Why the name service seems to be down, if it does.
    pub fn trouble(&self) -> Option<String> {
        lock(&self.trouble).clone()
    }

    pub fn set_trouble(&self, trouble: Option<String>) {
        *lock(&self.trouble) = trouble;
    }

    /// The account with this name, provided that it also has this uid. With another uid, it is
    /// someone else.
    pub async fn find_with_uid(&self, name: &UserName, uid: u32) -> Result<Found, Unavailable> {
        Ok(self.find(Key::Name(name.clone())).await?.filter(|person| person.identity.uid == uid))
    }
}
