//! `sshare`, and the queries of `sacctmgr`. Both list the accounts that the caller may use.

use std::ffi::OsString;

use remuda_client::routes;
use remuda_common::{api::slurm::Association, job::slurm::CLUSTER_NAME};

use crate::{
    failure::{Failure, Outcome},
    format::{Field, Format, Style},
    frontend::Frontend,
    jobs,
    options::{Grammar, Options, flag, items, value},
};

const SSHARE: Grammar = Grammar {
    command: "sshare",
    usage: "[OPTION...]",
    supported: &[
        value("accounts", Some('A')),
        value("clusters", Some('M')),
        value("format", Some('o')),
        flag("noheader", Some('n')),
        flag("parsable", Some('p')),
        flag("parsable2", Some('P')),
        value("users", Some('u')),
        // Every line is a user's.
        flag("Users", Some('U')),
    ],
    refused: &[
        flag("all", Some('a')),
        flag("long", Some('l')),
        flag("partition", Some('m')),
        flag("verbose", Some('v')),
    ],
    aliases: &[("cluster", "clusters")],
    variables: &[("SLURM_CLUSTERS", "clusters")],
};

const SACCTMGR: Grammar = Grammar {
    command: "sacctmgr",
    usage: "[OPTION...] {list|show} {account|association|cluster|qos|user} [CONDITION...] [format=FIELD,...]",
    supported: &[
        // Every line is an association, no query asks a question, and none changes anything.
        flag("associations", Some('s')),
        flag("immediate", Some('i')),
        flag("quiet", Some('Q')),
        flag("readonly", Some('r')),
        flag("noheader", Some('n')),
        flag("parsable", Some('p')),
        flag("parsable2", Some('P')),
    ],
    refused: &[flag("verbose", Some('v'))],
    aliases: &[],
    variables: &[],
};

/// One line of either command.
struct Line {
    association: Association,
    default_account: String,
    /// The name of the user, account, QOS or cluster that the line is about.
    name: String,
}

const fn field(name: &'static str, width: i32, value: fn(&Line) -> String) -> Field<Line> {
    Field::of_accounting(name, width, value)
}

const SSHARE_FIELDS: &[Field<Line>] = &[
    field("Account", -20, |line| line.association.account.clone()),
    field("Cluster", 10, |_| CLUSTER_NAME.to_owned()),
    field("Partition", 12, |_| String::new()),
    field("RawShares", 10, |line| line.association.weight.to_string()),
    field("User", 10, |line| line.association.user.to_string()),
];

const SACCTMGR_FIELDS: &[Field<Line>] = &[
    field("Account", 10, |line| line.association.account.clone()),
    field("Cluster", 10, |_| CLUSTER_NAME.to_owned()),
    Field { title: "Def Acct", ..field("DefaultAccount", 10, |line| line.default_account.clone()) },
    Field { title: "Share", ..field("Fairshare", 9, |line| line.association.weight.to_string()) },
    field("Name", 10, |line| line.name.clone()),
    field("Partition", 10, |_| String::new()),
    field("QOS", 20, |line| line.association.qos.join(",")),
    field("Share", 9, |line| line.association.weight.to_string()),
    field("User", 10, |line| line.association.user.to_string()),
];

/// The caller's associations, with those of other accounts left out if any accounts are named.
async fn load(
    frontend: &impl Frontend,
    options: &Options,
    users: &[&str],
    accounts: &[&str],
) -> Outcome<Vec<Line>> {
    let prefix = format!("{}: ", options.error("Problem talking to the database").message);
    let all = jobs::connect(frontend, &prefix)?.call(routes::slurm::associations()).await;
    let all = all.map_err(|error| Failure::of_query(&prefix, error))?;
    if let Some(other) = users.iter().find(|user| all.iter().any(|own| own.user.as_str() != **user))
    {
        return Err(
            options.error(format!("remuda lists only your own accounts, and not those of {other}"))
        );
    }
    let default_account =
        all.iter().find(|own| own.is_default).map(|own| own.account.clone()).unwrap_or_default();
    let selected = all
        .into_iter()
        .filter(|own| accounts.is_empty() || accounts.contains(&own.account.as_str()));
    Ok(selected
        .map(|association| Line {
            association,
            default_account: default_account.clone(),
            name: String::new(),
        })
        .collect())
}

fn print(options: &Options, fields: &[Field<Line>], format: &str, lines: Vec<Line>) -> Outcome {
    let format = Format::of_prefixes(items(format), fields)
        .map_err(|name| options.error(format!("Invalid field requested: \"{name}\"")))?;
    let parsable = options.last_of(&["parsable", "parsable2"]).map(|option| option.name);
    format.print(&Style::of_accounting(parsable, None), !options.has("noheader"), lines)
}

pub async fn sshare(frontend: &impl Frontend, words: &[OsString]) -> Outcome {
    let options = SSHARE.read(words)?;
    if let Some(word) = options.operands.first() {
        return Err(options.error(format!("Unrecognized option: {word}")));
    }
    let lines = load(frontend, &options, &options.list("users"), &options.list("accounts")).await?;
    print(
        &options,
        SSHARE_FIELDS,
        options.value("format").unwrap_or("Account,User,RawShares"),
        lines,
    )
}

/// What a query of `sacctmgr` lists.
#[derive(Clone, Copy, PartialEq)]
enum Entity {
    Account,
    Association,
    Cluster,
    Qos,
    User,
}

/// Whether `word` is `keyword`, or a beginning of it that has at least `min_length` letters.
fn abbreviates(word: &str, keyword: &str, min_length: usize) -> bool {
    word.len() >= min_length && keyword.starts_with(&word.to_lowercase())
}

impl Entity {
    fn read(word: &str) -> Option<Self> {
        let keywords = [
            ("accounts", Self::Account),
            ("associations", Self::Association),
            ("clusters", Self::Cluster),
            ("qos", Self::Qos),
            ("users", Self::User),
        ];
        keywords
            .into_iter()
            .find(|(keyword, _)| abbreviates(word, keyword, 2))
            .map(|(_, entity)| entity)
    }

    fn default_format(self) -> &'static str {
        match self {
            Self::Account => "Account",
            Self::Association => "Cluster,Account,User,Partition,Share,QOS",
            Self::Cluster => "Cluster",
            Self::Qos => "Name",
            Self::User => "User,DefaultAccount",
        }
    }

    fn names(self, association: &Association) -> Vec<String> {
        match self {
            Self::Account | Self::Association => vec![association.account.clone()],
            Self::Cluster => vec![CLUSTER_NAME.to_owned()],
            Self::Qos => association.qos.clone(),
            Self::User => vec![association.user.to_string()],
        }
    }
}

/// The words after a query's entity.
#[derive(Default)]
struct Conditions<'a> {
    names: Vec<&'a str>,
    users: Vec<&'a str>,
    accounts: Vec<&'a str>,
    clusters: Vec<&'a str>,
    format: Option<&'a str>,
    with_associations: bool,
}

impl<'a> Conditions<'a> {
    /// Fails with the first word that it does not know.
    fn read(words: &'a [String]) -> Result<Self, &'a str> {
        let mut conditions = Self::default();
        for word in words {
            match word.split_once('=') {
                None if word.eq_ignore_ascii_case("where") => {}
                None if abbreviates(word, "withassociations", 5) => {
                    conditions.with_associations = true
                }
                None => conditions.names.extend(items(word)),
                Some((key, list)) if abbreviates(key, "format", 1) => {
                    conditions.format = Some(list)
                }
                Some((key, list)) if abbreviates(key, "names", 1) => {
                    conditions.names.extend(items(list))
                }
                Some((key, list)) if abbreviates(key, "users", 1) => {
                    conditions.users.extend(items(list))
                }
                Some((key, list)) if abbreviates(key, "accounts", 2) => {
                    conditions.accounts.extend(items(list))
                }
                Some((key, list)) if abbreviates(key, "clusters", 1) => {
                    conditions.clusters.extend(items(list))
                }
                Some(_) => return Err(word),
            }
        }
        Ok(conditions)
    }
}

pub async fn sacctmgr(frontend: &impl Frontend, words: &[OsString]) -> Outcome {
    let options = SACCTMGR.read(words)?;
    let (entity, rest) = match &options.operands[..] {
        [verb, entity, rest @ ..]
            if abbreviates(verb, "list", 1) || abbreviates(verb, "show", 3) =>
        {
            (entity, rest)
        }
        words => {
            let words = words.join(" ");
            return Err(options.error(format!("remuda has only `list` and `show`, and not `{words}`; its accounts are the classes of `remuda policy`")));
        }
    };
    let entity = Entity::read(entity)
        .ok_or_else(|| options.error(format!("remuda cannot list {entity}")))?;
    let mut conditions = Conditions::read(rest)
        .map_err(|word| options.error(format!("Unknown condition: {word}")))?;
    if entity == Entity::User {
        conditions.users.append(&mut conditions.names);
    }
    let has_line_for_each = entity == Entity::Association
        || conditions.with_associations
        || options.has("associations");

    let mut lines: Vec<Line> = Vec::new();
    for line in load(frontend, &options, &conditions.users, &conditions.accounts).await? {
        for name in entity.names(&line.association) {
            let is_named = conditions.names.is_empty() || conditions.names.contains(&name.as_str());
            if is_named && (has_line_for_each || lines.iter().all(|earlier| earlier.name != name)) {
                lines.push(Line {
                    name,
                    association: line.association.clone(),
                    default_account: line.default_account.clone(),
                });
            }
        }
    }
    if !conditions.clusters.is_empty() && !conditions.clusters.contains(&CLUSTER_NAME) {
        lines.clear();
    }
    print(&options, SACCTMGR_FIELDS, conditions.format.unwrap_or(entity.default_format()), lines)
}
