//! Reads the values of settings that have a syntax of their own.

use std::str::FromStr;

use remuda_common::{
    base::{
        error::{UserError, quoted},
        limits,
        units::{Bytes, Gpus, plain_number, whole_number},
    },
    job::spec,
};

/// Reads one or more items, separated by commas or spaces.
pub(crate) fn list<T: FromStr<Err = UserError>>(text: &str) -> Result<Vec<T>, UserError> {
    let words = text.split([',', ' ']).filter(|word| !word.is_empty());
    let items: Vec<T> = words.map(str::parse).collect::<Result<_, _>>()?;
    // An empty list usually comes from a shell variable that is not set.
    if items.is_empty() {
        return Err(UserError::new("this is empty"));
    }
    Ok(items)
}

/// A TCP port other than 0.
#[derive(Debug, Clone, Copy)]
pub struct Port(pub u16);

impl FromStr for Port {
    type Err = UserError;

    fn from_str(text: &str) -> Result<Self, UserError> {
        match text.trim().parse() {
            Ok(port) if port > 0 => Ok(Self(port)),
            _ => Err(UserError::new(format!("{} is not a port", quoted(text)))
                .hint("give the one that the job listens on, such as `8888`")),
        }
    }
}

/// The smallest and the largest number of tasks or nodes that a role accepts.
#[derive(Debug, Clone, Copy)]
pub(crate) struct TaskRange {
    pub min: u32,
    pub max: u32,
}

impl TaskRange {
    pub fn exactly(count: u32) -> Self {
        Self { min: count, max: count }
    }

    /// The role's `max_replicas`, which a fixed count leaves unset.
    pub fn max_replicas(self) -> Option<u32> {
        (self.max > self.min).then_some(self.max)
    }
}

fn task_count(text: &str) -> Result<u32, UserError> {
    let count = whole_number(text)?.unsigned_abs();
    spec::check_task_count(count)?;
    Ok(count as u32)
}

/// Reads `4`, `2..8`, or Slurm's `2-8`.
impl FromStr for TaskRange {
    type Err = UserError;

    fn from_str(text: &str) -> Result<Self, UserError> {
        let with_hint =
            |error: UserError| error.hint(format!("write `4` or `2..8`, up to {}", limits::TASKS));
        // A dash at the start is a minus sign.
        let slurm_ends = text.split_once('-').filter(|(min, _)| !min.is_empty());
        let (min, max) = text.split_once("..").or(slurm_ends).unwrap_or((text, text));
        let min = task_count(min).map_err(with_hint)?;
        let max = task_count(max).map_err(with_hint)?;
        if min > max {
            let error = UserError::new(format!("the range {} runs backwards", quoted(text)));
            return Err(with_hint(error));
        }
        Ok(Self { min, max })
    }
}

/// Reads `2`, `0.25` or `h100:2`, and returns the model and the amount.
pub fn gpus(text: &str) -> Result<(Option<String>, Gpus), UserError> {
    const HINT: &str =
        "write a count such as `2`, a fraction such as `0.25`, or a model too: `h100:2`";
    let (model, count) = match text.rsplit_once(':') {
        Some((model, count)) => (Some(model.trim().to_lowercase()), count),
        None => (None, text),
    };
    if let Some(model) = &model {
        spec::check_gpu_model(model)?;
    }
    let count = plain_number(count).map_err(|error| error.hint(HINT))?;
    if count > 0.0 && count < 0.001 {
        return Err(UserError::new(format!("{} is less than a thousandth of a GPU", quoted(text)))
            .hint(HINT));
    }
    Ok((model, spec::check_gpus(Gpus::of_request(count))?))
}

/// Reads a size and checks its bounds. Returns `None` for `auto`.
pub(crate) fn size_unless_auto(
    text: &str,
    check: fn(Bytes) -> Result<Bytes, UserError>,
) -> Result<Option<Bytes>, UserError> {
    if text.eq_ignore_ascii_case("auto") {
        return Ok(None);
    }
    check(text.parse()?).map(Some)
}
