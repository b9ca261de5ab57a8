//! Lists of nodes as Slurm writes them, read as `srun` reads them.

use crate::base::{
    error::{UserError, quoted},
    ids::NodeName,
    limits,
};

/// Expands a list such as `gpu[01-03],login` into its names.
pub fn expand(text: &str) -> Result<Vec<NodeName>, UserError> {
    expand_ranges(text)?.into_iter().map(NodeName::try_from).collect()
}

/// Expands the ranges, without checking that the results are node names. So they may be patterns.
pub(crate) fn expand_ranges(text: &str) -> Result<Vec<String>, UserError> {
    let malformed = || {
        UserError::new(format!("{} is not a list of up to {} nodes", quoted(text), limits::HOSTS))
            .hint("write names with commas, or ranges such as `gpu[01-08,12]`")
    };
    remuda_wire::hostlist::expand(text, limits::HOSTS).ok_or_else(malformed)
}

#[cfg(test)]
mod tests {
    #[test]
    fn ranges_keep_their_padding() {
        let names = super::expand("gpu[08-10,3], r[1-2]n[1-2] login").unwrap();
        let names: Vec<&str> = names.iter().map(|name| name.as_str()).collect();
        assert_eq!(names.join(" "), "gpu08 gpu09 gpu10 gpu3 r1n1 r1n2 r2n1 r2n2 login");
        for bad in ["a[1", "a[2-1]", "a[x]", "a[1-99999999999]", "a[1-999]b[1-999]", "a.b"] {
            assert!(super::expand(bad).is_err(), "{bad}");
        }
    }
}
