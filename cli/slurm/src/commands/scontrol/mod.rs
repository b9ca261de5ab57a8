//! `scontrol`: shows and changes jobs, and shows the cluster.

mod change;
mod show;

use std::ffi::OsString;

use remuda_client::routes;

use self::change::Action;
use crate::{
    failure::{Failure, Outcome, print},
    frontend::Frontend,
    options::{Grammar, flag, value},
};

const GRAMMAR: Grammar = Grammar {
    command: "scontrol",
    usage: "[OPTION...] {show|hold|release|requeue|requeuehold|update|ping} [ARGUMENT...]",
    supported: &[
        // No partition is hidden, there is one cluster, and no command prints warnings.
        flag("all", Some('a')),
        flag("federation", None),
        flag("hide", None),
        flag("local", None),
        flag("quiet", Some('Q')),
        value("clusters", Some('M')),
        flag("help", Some('h')),
        flag("oneliner", Some('o')),
    ],
    refused: &[
        flag("details", Some('d')),
        flag("future", Some('F')),
        value("uid", Some('u')),
        flag("verbose", Some('v')),
    ],
    aliases: &[("cluster", "clusters")],
    variables: &[("SLURM_CLUSTERS", "clusters")],
};

/// Each keyword, with the fewest of its letters that will do.
const KEYWORDS: [(&str, usize); 9] = [
    ("hold", 4),
    ("ping", 3),
    ("release", 3),
    ("requeue", 3),
    ("requeuehold", 11),
    ("show", 3),
    ("uhold", 5),
    ("update", 1),
    ("version", 4),
];

/// The first of `keywords` that `word` stands for.
fn keyword(word: &str, keywords: &[(&'static str, usize)]) -> Option<&'static str> {
    let word = word.to_lowercase();
    let found = keywords
        .iter()
        .find(|(keyword, min_length)| word.len() >= *min_length && keyword.starts_with(&word));
    found.map(|(keyword, _)| *keyword)
}

async fn ping(frontend: &impl Frontend) -> Outcome {
    let client = frontend.client().map_err(|error| Failure::error("scontrol", error))?;
    let answer = client.call(routes::status()).await;
    let url = client.current_endpoint().url;
    print(format_args!(
        "Slurmctld(primary) at {url} is {}",
        if answer.is_ok() { "UP" } else { "DOWN" }
    ))?;
    answer.map(drop).map_err(|error| Failure::new(format_args!("remuda: {error}")))
}

pub async fn run(frontend: &impl Frontend, words: &[OsString]) -> Outcome {
    let options = GRAMMAR.read(words)?;
    let Some((first, rest)) = options.operands.split_first() else {
        return Err(
            options.error("remuda has no interactive mode; give a command, such as `show job`")
        );
    };
    let keyword = keyword(first, &KEYWORDS)
        .ok_or_else(|| Failure::new(format!("invalid keyword: {first}")))?;
    match keyword {
        "ping" => ping(frontend).await,
        "version" => print(remuda_wire::slurm::version_line()),
        _ if rest.is_empty() => {
            Err(Failure::new(format!("too few arguments for keyword:{keyword}")))
        }
        "show" => show::run(frontend, rest, options.has("oneliner")).await,
        "update" => change::update(frontend, rest).await,
        "release" => change::apply(frontend, Action::Release, rest).await,
        "requeue" => change::apply(frontend, Action::Requeue, rest).await,
        "requeuehold" => change::apply(frontend, Action::RequeueAndHold, rest).await,
        _ => change::apply(frontend, Action::Hold, rest).await,
    }
}
