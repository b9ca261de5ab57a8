//! How each type of value is read from a policy and shown in one.

use std::collections::BTreeSet;

use toml::Value;

use super::{Choice, ClassPolicy, Groups, Member, Order, Placement, Preempt};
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

const EVERYONE: &str = "*";

/// Every value is read as text, so `8` and `"8"` are the same. A list's items have commas between them.
pub(super) trait Field {
    fn read(&mut self, text: &str) -> Result<(), UserError>;
    fn show(&self) -> Value;

    fn is_list(&self) -> bool {
        matches!(self.show(), Value::Array(_) | Value::Table(_))
    }
}

macro_rules! field {
    ($($type:ty),+; |$text:ident| $read:expr; |$own:ident| $show:expr) => {$(
        impl Field for $type {
            fn read(&mut self, $text: &str) -> Result<(), UserError> {
                *self = $read;
                Ok(())
            }

            fn show(&self) -> Value {
                let $own = self;
                $show.into()
            }
        }
    )+};
}

fn items(text: &str) -> impl Iterator<Item = &str> {
    let mut in_range = false;
    let items = text.split(move |c: char| {
        in_range = (in_range || c == '[') && c != ']';
        !in_range && (c == ',' || c == ';' || c.is_whitespace())
    });
    items.filter(|item| !item.is_empty())
}

fn texts(items: impl IntoIterator<Item = impl ToString>) -> Vec<String> {
    items.into_iter().map(|item| item.to_string()).collect()
}

fn is_nothing(text: &str) -> bool {
    ["", "0", "none", "unlimited"].iter().any(|word| word.eq_ignore_ascii_case(text))
}

/// A number that rounds to 0 would mean the opposite: unlimited.
fn thousandths(text: &str) -> Result<u64, UserError> {
    match if is_nothing(text) { 0.0 } else { plain_number(text)? } {
        count if count == 0.0 || (0.001..1e12).contains(&count) => {
            Ok((count * 1000.0).round() as u64)
        }
        _ => Err(UserError::new(format!("{} is too small or too large", quoted(text)))),
    }
}

fn signed_number(text: &str) -> Result<f64, UserError> {
    match text.strip_prefix(['-', '−']) {
        Some(size) => Ok(-plain_number(size)?),
        None => plain_number(text.trim_start_matches('+')),
    }
}

fn number(thousandths: u64) -> Value {
    if thousandths.is_multiple_of(1000) {
        (thousandths / 1000).cast_signed().into()
    } else {
        (thousandths as f64 / 1000.0).into()
    }
}

/// A user's name must not be taken for that of a group.
fn group(text: &str) -> Result<GroupName, UserError> {
    let bare = || {
        UserError::new(format!("{} is no group", quoted(text)))
            .hint("write a group as `@NAME`; `remuda user add NAME --role ROLE` lets one user in")
    };
    text.strip_prefix('@').ok_or_else(bare)?.parse()
}

field!(Choice, Order, Placement, Preempt, ClassPolicy, ClassName, PoolName; |text| text.parse()?; |own| own.to_string());
field!(bool; |text| yes_or_no(text)?; |own| *own);
field!(u32; |text| whole_number(text)?.try_into().unwrap_or(u32::MAX); |own| *own);
field!(i32; |text| priority(text)?; |own| *own);
field!(Seconds; |text| if text == "0" { Seconds(0) } else { text.parse()? }; |own| own.to_string());
field!(Gpus, Cpus; |text| Self(thousandths(text)?); |own| number(own.0));
field!(
    Bytes;
    |text| if is_nothing(text) { Bytes(0) } else { text.parse()? };
    |own| if own.0 == 0 { Value::from(0) } else { own.exactly().into() }
);
field!(
    Option<Seconds>;
    |text| (!is_nothing(text)).then(|| text.parse()).transpose()?.filter(|span| *span > Seconds(0));
    |own| own.map_or("none".to_owned(), |span| span.to_string())
);
field!(
    Option<PoolName>, Option<ClassName>;
    |text| (!text.is_empty()).then(|| text.parse()).transpose()?;
    |own| own.as_ref().map(ToString::to_string).unwrap_or_default()
);
field!(
    Option<Gpus>, Option<Cpus>, Option<Bytes>;
    |text| match text.eq_ignore_ascii_case("inherit") {
        true => None,
        false => Some(read_new(text)?),
    };
    |own| own.as_ref().map_or("inherit".into(), Field::show)
);
field!(Vec<String>; |text| texts(items(text)); |own| own.clone());
field!(BTreeSet<PoolName>; |text| items(text).map(str::parse).collect::<Result<_, _>>()?; |own| texts(own));
field!(
    Option<BTreeSet<Member>>;
    |text| match items(text).any(|item| item == EVERYONE) {
        true => None,
        false => Some(items(text).map(str::parse).collect::<Result<_, _>>()?),
    };
    |own| own.as_ref().map_or(texts([EVERYONE]), texts)
);
field!(
    Groups;
    |text| items(text).map(group).collect::<Result<_, _>>()?;
    |own| texts(own.iter().map(|group| format!("@{group}")))
);
field!(Points; |text| signed_number(text)?.into(); |own| f64::from(*own));
field!(
    BTreeSet<u32>;
    |text| items(text).map(read_new).collect::<Result<_, _>>()?;
    |own| Vec::from_iter(own.iter().copied())
);
field!(Labels; |text| read_labels(text)?; |own| own.clone());

fn read_new<T: Field + Default>(text: &str) -> Result<T, UserError> {
    let mut value = T::default();
    value.read(text).map(|()| value)
}
