//! Which of a cluster's heads to try next.

use std::sync::{Mutex, MutexGuard};

use remuda_common::protocol::agent::ApiEndpoint;
use reqwest::Url;

use crate::lock;

type OnChange = Box<dyn Fn(&ApiEndpoint) + Send + Sync>;

/// The URLs of a cluster's heads, in the order in which to try them.
pub(crate) struct Heads(Mutex<State>);

struct State {
    /// What a client would save, to start from next time.
    endpoint: ApiEndpoint,
    /// Never empty. A head that fails moves to the back.
    order: Vec<String>,
    on_change: Option<OnChange>,
    /// The lists of heads in responses are ignored.
    is_fixed: bool,
}

fn has_same_origin(head: &str, url: &Url) -> bool {
    Url::parse(head).is_ok_and(|head| head.origin() == url.origin())
}

impl Heads {
    /// A `url` that is not among the endpoint's heads, such as a tunnel's, is tried first.
    pub fn new(endpoint: &ApiEndpoint) -> Self {
        let mut order = endpoint.heads.clone();
        if !order.contains(&endpoint.url) {
            order.insert(0, endpoint.url.clone());
        }
        Self(Mutex::new(State {
            endpoint: endpoint.clone(),
            order,
            on_change: None,
            is_fixed: false,
        }))
    }

    /// The endpoint's `url` alone, for good.
    pub fn fixed(endpoint: &ApiEndpoint) -> Self {
        let order = vec![endpoint.url.clone()];
        Self(Mutex::new(State {
            endpoint: endpoint.clone(),
            order,
            on_change: None,
            is_fixed: true,
        }))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.0)
    }

    pub fn on_change(&self, callback: OnChange) {
        self.state().on_change = Some(callback);
    }

    pub fn first(&self) -> String {
        self.state().order[0].clone()
    }

    pub fn count(&self) -> usize {
        self.state().order.len()
    }

    pub fn endpoint(&self) -> ApiEndpoint {
        self.state().endpoint.clone()
    }

    pub fn move_to_back(&self, failed: &Url) {
        self.state().order.sort_by_key(|head| has_same_origin(head, failed));
    }

    /// Takes in the certificate authority that has replaced the endpoint's.
    pub fn learn_authority(&self, pem: String) {
        let State { endpoint, on_change, .. } = &mut *self.state();
        if endpoint.authority.as_ref() == Some(&pem) {
            return;
        }
        endpoint.authority = Some(pem);
        if let Some(on_change) = on_change {
            on_change(endpoint);
        }
    }

    /// Takes in the list of heads from a response: new heads go to the back, and heads that the list
    /// lacks are dropped.
    pub fn learn(&self, header: &str) {
        let listed: Vec<&str> =
            header.split(',').filter(|url| url.starts_with("https://")).collect();
        let State { endpoint, order, on_change, is_fixed } = &mut *self.state();
        if *is_fixed {
            return;
        }
        for url in &listed {
            if !order.iter().any(|known| known == url) {
                order.push((*url).to_owned());
            }
        }
        let mut heads = order.clone();
        heads.retain(|url| listed.contains(&url.as_str()));
        if heads.is_empty() || heads == endpoint.heads {
            return;
        }
        endpoint.set_heads(heads);
        order.retain(|url| *url == endpoint.url || endpoint.heads.contains(url));
        if let Some(on_change) = on_change {
            on_change(endpoint);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_head_that_works_is_remembered_first_and_one_that_has_left_is_forgotten() {
        let heads = Heads::new(&ApiEndpoint::new("https://a".to_owned(), None, None));
        heads.learn("https://b,https://a,https://c");
        heads.move_to_back(&"https://a/api/v1/jobs".parse().unwrap());
        heads.learn("https://a,https://b,https://c");
        assert_eq!(Heads::new(&heads.endpoint()).first(), "https://b");
        heads.learn("https://b,https://c,https://d,http://plain");
        assert_eq!(heads.endpoint().url, "https://b");
        assert_eq!(heads.endpoint().heads, ["https://b", "https://c", "https://d"]);
        assert_eq!(heads.count(), 3);
    }

    #[test]
    fn a_tunnel_is_still_tried_first() {
        let heads = Heads::new(&ApiEndpoint::new("https://localhost:9".to_owned(), None, None));
        heads.learn("https://a,https://b");
        assert_eq!(Heads::new(&heads.endpoint()).first(), "https://localhost:9");
    }
}
