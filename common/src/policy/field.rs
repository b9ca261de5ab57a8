//! How each type of value is parsed from a policy file, and shown in one.

use std::collections::BTreeSet;

use toml::Value;

use super::{ClassPolicy, Groups, Member, NodeChoice, Order, Placement, Preempt};
use crate::{
    base::{
        error::{UserError, quoted},
        ids::{ClassName, GroupName, PoolName},
        units::{Bytes, Cpus, Gpus, Seconds, plain_number, whole_number, yes_or_no},
    },
    job::spec::priority,
    node::{
        inventory::{Labels, read_labels},
        score::Points,
    },
};

/// In a class's `users`, stands for all users.
const EVERYONE: &str = "*";

/// The value of one key. Every value is parsed from text, so `8` and `"8"` mean the same. The items
/// of a list are separated by commas.
pub(super) trait Field {
    fn read(&mut self, text: &str) -> Result<(), UserError>;
    fn show(&self) -> Value;

    fn is_list(&self) -> bool {
        matches!(self.show(), Value::Array(_) | Value::Table(_))
    }
}

/// Implements [`Field`] for one or more types. The first closure parses `text` into a value, and
/// may use `?`. The second converts `value` into something that TOML can hold.
macro_rules! field {
    ($($type:ty),+; |$text:ident| $read:expr; |$value:ident| $show:expr) => {$(
        impl Field for $type {
            fn read(&mut self, $text: &str) -> Result<(), UserError> {
                *self = $read;
                Ok(())
            }

            fn show(&self) -> Value {
                let $value = self;
                $show.into()
            }
        }
    )+};
}

/// Splits a list at commas, semicolons and whitespace, except inside a range such as `gpu[1,3]`.
fn split_list(text: &str) -> impl Iterator<Item = &str> {
    let mut in_range = false;
    let items = text.split(move |c: char| {
        match c {
            '[' => in_range = true,
            ']' => in_range = false,
            _ => {}
        }
        !in_range && (c == ',' || c == ';' || c.is_whitespace())
    });
    items.filter(|item| !item.is_empty())
}

fn to_strings(items: impl IntoIterator<Item = impl ToString>) -> Vec<String> {
    items.into_iter().map(|item| item.to_string()).collect()
}

fn is_zero_or_unlimited(text: &str) -> bool {
    ["", "0", "none", "unlimited"].iter().any(|word| word.eq_ignore_ascii_case(text))
}

/// Parses a count of GPUs or CPUs into thousandths. A positive number that would round to 0 is
/// refused, because 0 means unlimited.
fn parse_thousandths(text: &str) -> Result<u64, UserError> {
    if is_zero_or_unlimited(text) {
        return Ok(0);
    }
    let count = plain_number(text)?;
    if count != 0.0 && !(0.001..1e12).contains(&count) {
        return Err(UserError::new(format!("{} is too small or too large", quoted(text))));
    }
    Ok((count * 1000.0).round() as u64)
}

fn parse_signed(text: &str) -> Result<f64, UserError> {
    match text.strip_prefix(['-', '−']) {
        Some(magnitude) => Ok(-plain_number(magnitude)?),
        None => plain_number(text.trim_start_matches('+')),
    }
}

/// Shows thousandths as an integer if possible, and otherwise as a decimal.
fn show_thousandths(thousandths: u64) -> Value {
    if thousandths.is_multiple_of(1000) {
        (thousandths / 1000).cast_signed().into()
    } else {
        (thousandths as f64 / 1000.0).into()
    }
}

/// Parses `@NAME`. The `@` is required, so that a user's name is not mistaken for a group's.
fn parse_group(text: &str) -> Result<GroupName, UserError> {
    let Some(name) = text.strip_prefix('@') else {
        return Err(UserError::new(format!("{} is no group", quoted(text))).hint(
            "write a group as `@NAME`; `remuda user add NAME --role ROLE` lets one user in",
        ));
    };
    name.parse()
}

/// Parses a duration that is optional. A duration of zero also means none.
fn parse_optional_duration(text: &str) -> Result<Option<Seconds>, UserError> {
    if is_zero_or_unlimited(text) {
        return Ok(None);
    }
    let duration: Seconds = text.parse()?;
    Ok((duration > Seconds(0)).then_some(duration))
}

/// Parses a value of any type that is a [`Field`].
fn parse_field<T: Field + Default>(text: &str) -> Result<T, UserError> {
    let mut value = T::default();
    value.read(text)?;
    Ok(value)
}

/// Parses each item of a list into a set.
fn parse_set<T: Ord>(
    text: &str,
    parse_item: impl Fn(&str) -> Result<T, UserError>,
) -> Result<BTreeSet<T>, UserError> {
    split_list(text).map(parse_item).collect()
}

// Single values.

field!(
    NodeChoice, Order, Placement, Preempt, ClassPolicy, ClassName, PoolName;
    |text| text.parse()?;
    |value| value.to_string()
);
field!(bool; |text| yes_or_no(text)?; |value| *value);
field!(u32; |text| whole_number(text)?.try_into().unwrap_or(u32::MAX); |value| *value);
// The only signed key is a class's priority.
field!(i32; |text| priority(text)?; |value| *value);
field!(Points; |text| parse_signed(text)?.into(); |value| f64::from(*value));
field!(
    Seconds;
    |text| if text == "0" { Seconds(0) } else { text.parse()? };
    |value| value.to_string()
);
field!(Gpus, Cpus; |text| Self(parse_thousandths(text)?); |value| show_thousandths(value.0));
field!(
    Bytes;
    |text| if is_zero_or_unlimited(text) { Bytes(0) } else { text.parse()? };
    |value| if value.0 == 0 { Value::from(0) } else { value.exactly().into() }
);

// Optional values.

field!(
    Option<Seconds>;
    |text| parse_optional_duration(text)?;
    |value| value.map_or("none".to_owned(), |duration| duration.to_string())
);
field!(
    Option<PoolName>, Option<ClassName>;
    |text| if text.is_empty() { None } else { Some(text.parse()?) };
    |value| value.as_ref().map(ToString::to_string).unwrap_or_default()
);
field!(
    Option<Gpus>, Option<Cpus>, Option<Bytes>;
    |text| if text.eq_ignore_ascii_case("inherit") { None } else { Some(parse_field(text)?) };
    |value| value.as_ref().map_or("inherit".into(), Field::show)
);

// Lists.

field!(Vec<String>; |text| to_strings(split_list(text)); |value| value.clone());
field!(BTreeSet<PoolName>; |text| parse_set(text, str::parse)?; |value| to_strings(value));
field!(
    BTreeSet<u32>;
    |text| parse_set(text, parse_field)?;
    |value| value.iter().copied().collect::<Vec<_>>()
);
field!(
    Option<BTreeSet<Member>>;
    |text| if split_list(text).any(|item| item == EVERYONE) {
        None
    } else {
        Some(parse_set(text, str::parse)?)
    };
    |value| value.as_ref().map_or(to_strings([EVERYONE]), to_strings)
);
field!(
    Groups;
    |text| parse_set(text, parse_group)?;
    |value| to_strings(value.iter().map(|group| format!("@{group}")))
);
field!(Labels; |text| read_labels(text)?; |value| value.clone());
