//! How a node says what it has cached, and how a job says what it would fetch.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    base::ids::UserName,
    job::{
        bundle::Digest,
        files::{Files, Source, Upload, Workspace},
        spec::Accepted,
    },
};

/// A node reports at most this many cached images, and this many cached inputs.
pub const MAX_CACHE_KEYS: usize = 256;

/// Stands for one image or input, without showing monitoring tools whose or which it is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
pub struct Fingerprint(u64);

impl Fingerprint {
    /// A fingerprint has 48 bits, so that it survives a JSON reader that has only floats.
    fn of(text: &str) -> Self {
        let Digest([a, b, c, d, e, f, ..]) = Digest::of(text.as_bytes());
        Self(u64::from_be_bytes([0, 0, a, b, c, d, e, f]))
    }

    /// An image with a digest is known by the digest alone, and any other by its registry, path and tag.
    pub fn of_image(reference: &str) -> Self {
        if let Some((_, digest)) = reference.split_once('@') {
            return Self::of(digest);
        }
        let name = reference.strip_prefix("docker.io/").unwrap_or(reference);
        let name = name.strip_prefix("library/").unwrap_or(name);
        let has_tag = name.rsplit('/').next().is_some_and(|last| last.contains(':'));
        Self::of(&format!("{name}{}", if has_tag { "" } else { ":latest" }))
    }

    /// The user is part of an input's fingerprint, because each user has a cache of their own.
    pub fn of_input(user: &UserName, digest: Digest) -> Self {
        Self::of(&format!("{user} {digest}"))
    }
}

impl Accepted {
    /// The images and inputs that a node would have to fetch for the job, unless it has them.
    pub fn cacheable(&self) -> BTreeSet<Fingerprint> {
        let images = self.spec.roles.iter().filter_map(|role| role.image.as_deref());
        let inputs =
            self.spec.files.digests().map(|digest| Fingerprint::of_input(&self.user.name, digest));
        images.map(Fingerprint::of_image).chain(inputs).collect()
    }
}

impl Files {
    /// The digests of the workspace and the inputs whose content is known beforehand.
    pub fn digests(&self) -> impl Iterator<Item = Digest> {
        let of_upload = |upload: &Upload| upload.bundle.map(|bundle| bundle.manifest);
        let workspace = match &self.workspace {
            Some(Workspace::Upload(upload)) => of_upload(upload),
            _ => None,
        };
        let inputs = self.inputs.iter().filter_map(move |input| match &input.source {
            Source::Upload(upload) => of_upload(upload),
            Source::Url(_) => input.sha256,
            Source::Job(_) => None,
        });
        workspace.into_iter().chain(inputs)
    }
}

#[cfg(test)]
mod tests {
    use super::Fingerprint;

    #[test]
    fn images_match_by_digest_or_by_their_whole_name() {
        let same = |a, b| Fingerprint::of_image(a) == Fingerprint::of_image(b);
        assert!(same("docker.io/library/python", "python:latest"));
        assert!(same("a.example/x:1@sha256:ab", "b.example/y@sha256:ab"));
        assert!(!same("x@sha256:ab", "x@sha256:cd"));
        assert!(!same("a.example/torch:2", "b.example/torch:2"));
    }
}
