//! The features by which two runs are compared: name, command, size, limit and numeric flags.

use remuda_common::{
    base::units::{Cpus, Seconds},
    job::spec::JobSpec,
};
use serde::{Deserialize, Serialize};

const MAX_FLAGS: usize = 12;

/// The length of the longest flag name that is kept.
const MAX_FLAG_LENGTH: usize = 48;

/// A flag whose name ends in one of these is a label that happens to be a number.
const LABELS: [&str; 7] = ["seed", "port", "rank", "id", "index", "fold", "device"];

/// A run's weight is multiplied by this for each feature in which it differs from the job.
const IF_DIFFERENT: f64 = 0.25;

/// What is stored about a job in order to compare it with later jobs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Features {
    name: u64,
    /// The hash of the job's images and commands, without the numbers in their flags.
    command: u64,
    gpus: u64,
    cpus: Cpus,
    pub limit: Option<Seconds>,
    /// Each numeric flag's name and value. A value is stored as its bits, so that states can be
    /// compared.
    flags: Vec<(String, u64)>,
}

/// FNV-1a, because hashes are stored and so must never change.
pub(super) fn hash<'a>(words: impl IntoIterator<Item = &'a str>) -> u64 {
    let bytes = words.into_iter().flat_map(|word| word.bytes().chain([0]));
    bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3)
    })
}

fn number(word: &str) -> Option<f64> {
    word.trim_matches(['"', '\'', ';']).parse().ok().filter(|value: &f64| value.is_finite())
}

impl Features {
    /// Flags are `--name 8`, `--name=8` or `name=8`, inside a shell's command or a script too.
    pub fn of(spec: &JobSpec) -> Self {
        let of_roles = spec.roles.iter().flat_map(|role| role.image.iter().chain(&role.command));
        let of_script =
            spec.slurm.iter().flat_map(|batch| batch.arguments.iter().chain([&batch.script]));
        let lines = of_roles
            .chain(of_script)
            .flat_map(|text| text.lines())
            .filter(|line| !line.starts_with('#'));
        let mut words = lines.flat_map(str::split_whitespace).peekable();
        let mut without_numbers = Vec::new();
        let mut flags = Vec::<(String, u64)>::new();
        while let Some(word) = words.next() {
            let joined =
                word.split_once('=').and_then(|(name, value)| Some((name, number(value)?)));
            let flag = joined.or_else(|| {
                let value =
                    words.next_if(|next| word.starts_with('-') && number(next).is_some())?;
                Some((word, number(value)?))
            });
            without_numbers.push(flag.map_or(word, |(name, _)| name));
            let Some((name, value)) = flag.filter(|(name, _)| name.len() <= MAX_FLAG_LENGTH) else {
                continue;
            };
            let name = name.trim_start_matches('-').to_lowercase().replace('_', "-");
            let is_label =
                name.rsplit(['-', '.']).next().is_some_and(|last| LABELS.contains(&last));
            if !is_label && flags.len() < MAX_FLAGS && flags.iter().all(|(known, _)| *known != name)
            {
                flags.push((name, value.to_bits()));
            }
        }
        // Sizes that a prediction may have set are left out.
        let roles = spec.roles.iter().map(|role| {
            let asks_by_memory = role.auto_gpu_memory || role.gpu_memory.is_some();
            let devices = role.gpus.0.div_ceil(1000).max(asks_by_memory.into());
            let cpus = if devices == 0 { role.cpus.unwrap_or_default() } else { Cpus(0) };
            (devices * u64::from(role.replicas), cpus.share(role.replicas.into(), 1))
        });
        Self {
            name: hash([spec.name.as_str()]),
            command: hash(without_numbers),
            gpus: roles.clone().map(|(gpus, _)| gpus).sum(),
            cpus: roles.map(|(_, cpus)| cpus).sum(),
            limit: spec.time_limit,
            flags,
        }
    }

    pub fn flags(&self) -> impl Iterator<Item = (&str, f64)> {
        self.flags.iter().map(|(name, bits)| (name.as_str(), f64::from_bits(*bits)))
    }

    pub fn flag(&self, name: &str) -> Option<f64> {
        self.flags().find(|(value, _)| *value == name).map(|(_, value)| value)
    }

    /// From 0 to 1, where 1 means that the two runs are the same in every feature.
    pub fn similarity(&self, other: &Self) -> f64 {
        let differences = [
            self.name != other.name,
            self.command != other.command,
            (self.gpus, self.cpus) != (other.gpus, other.cpus),
            self.limit != other.limit,
        ];
        let of_flags = self.flags().map(|(name, value)| match other.flag(name) {
            Some(theirs) if theirs == value => 1.0,
            Some(theirs) if value * theirs > 0.0 => {
                (value / theirs).min(theirs / value).max(IF_DIFFERENT)
            }
            _ => IF_DIFFERENT,
        });
        differences
            .into_iter()
            .filter(|differs| *differs)
            .map(|_| IF_DIFFERENT)
            .chain(of_flags)
            .product()
    }
}
