//! Which of a cluster's heads to try next.

use std::sync::{Mutex, MutexGuard};

use remuda_common::protocol::agent::ApiEndpoint;
use reqwest::Url;

use crate::lock;

type Remember = Box<dyn Fn(&ApiEndpoint) + Send + Sync>;

pub(crate) struct Heads(Mutex<Known>);

struct Known {
    link: ApiEndpoint,
    /// Never empty. One that fails goes to the back.
    order: Vec<String>,
    remember: Option<Remember>,
    learns: bool,
}

fn is_at(head: &str, url: &Url) -> bool {
    Url::parse(head).is_ok_and(|head| head.origin() == url.origin())
}

impl Heads {
    pub fn of(link: &ApiEndpoint) -> Self {
        let own = Some(&link.url).filter(|url| !link.heads.contains(url));
        let order = own.into_iter().chain(&link.heads).cloned().collect();
        Self(Mutex::new(Known { link: link.clone(), order, remember: None, learns: true }))
    }

    pub fn only(link: &ApiEndpoint) -> Self {
        Self(Mutex::new(Known {
            link: link.clone(),
            order: vec![link.url.clone()],
            remember: None,
            learns: false,
        }))
    }

    fn known(&self) -> MutexGuard<'_, Known> {
        lock(&self.0)
    }

    pub fn remember_with(&self, remember: Remember) {
        self.known().remember = Some(remember);
    }

    pub fn first(&self) -> String {
        self.known().order[0].clone()
    }

    pub fn count(&self) -> usize {
        self.known().order.len()
    }

    pub fn link(&self) -> ApiEndpoint {
        self.known().link.clone()
    }

    pub fn put_last(&self, failed: &Url) {
        self.known().order.sort_by_key(|head| is_at(head, failed));
    }

    /// From the list that comes with an answer.
    pub fn learn(&self, listed: &str) {
        let listed: Vec<_> = listed.split(',').filter(|url| url.starts_with("https://")).collect();
        let Known { link, order, remember, learns: true } = &mut *self.known() else { return };
        let new: Vec<_> = listed.iter().filter(|url| order.iter().all(|old| old != *url)).collect();
        order.extend(new.into_iter().map(ToString::to_string));
        let heads: Vec<_> =
            order.iter().filter(|url| listed.contains(&&url[..])).cloned().collect();
        if heads != link.heads && !heads.is_empty() {
            link.set_heads(heads);
            order.retain(|url| *url == link.url || link.heads.contains(url));
            for remember in remember.iter() {
                remember(link);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_head_that_works_is_remembered_first_and_one_that_has_left_is_forgotten() {
        let heads = Heads::of(&ApiEndpoint::to("https://a".to_owned(), None, None));
        heads.learn("https://b,https://a,https://c");
        heads.put_last(&"https://a/api/v1/jobs".parse().unwrap());
        heads.learn("https://a,https://b,https://c");
        assert_eq!(Heads::of(&heads.link()).first(), "https://b");
        heads.learn("https://b,https://c,https://d,http://plain");
        assert_eq!(heads.link().url, "https://b");
        assert_eq!(heads.link().heads, ["https://b", "https://c", "https://d"]);
        assert_eq!(heads.count(), 3);
    }

    #[test]
    fn a_tunnel_stays_the_first_way_in() {
        let heads = Heads::of(&ApiEndpoint::to("https://localhost:9".to_owned(), None, None));
        heads.learn("https://a,https://b");
        assert_eq!(Heads::of(&heads.link()).first(), "https://localhost:9");
    }
}
