//! Stores the figures of every attempt as tuples, without keys, so that a job of 1,024 tasks fits
//! one journal record. A new figure goes at the end, and needs a new stored format.

use remuda_common::{job::resource_usage::ResourceUsage, node::score::ScoreParts};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub(crate) trait AsTuple: Sized {
    fn to_tuple(&self) -> impl Serialize;
    fn from_tuple<'de, D: Deserializer<'de>>(from: D) -> Result<Self, D::Error>;
}

macro_rules! as_tuple {
    ($name:ident: $($field:ident),+) => {
        impl AsTuple for $name {
            fn to_tuple(&self) -> impl Serialize {
                ($(self.$field),+)
            }

            fn from_tuple<'de, D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                Deserialize::deserialize(from).map(|($($field),+)| Self { $($field),+ })
            }
        }
    };
}

as_tuple!(ScoreParts: learnt, starts, pulls, transfers, load, cached);

as_tuple!(
    ResourceUsage: sampled_s, peak_cpus, peak_memory_bytes, peak_gpu_memory_bytes, peak_gpu_percent,
    mean_gpu_percent, gpus_used, measured_gpu_ms, used_gpu_ms, mean_received_bytes_per_s,
    before_busy_s, after_busy_s, had_company
);

impl<T: AsTuple> AsTuple for Option<Box<T>> {
    fn to_tuple(&self) -> impl Serialize {
        self.as_deref().map(T::to_tuple)
    }

    fn from_tuple<'de, D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Present<T: AsTuple>(#[serde(deserialize_with = "T::from_tuple")] T);

        Ok(Option::deserialize(from)?.map(|Present(value)| Box::new(value)))
    }
}

pub(crate) fn serialize<S: Serializer>(value: &impl AsTuple, to: S) -> Result<S::Ok, S::Error> {
    value.to_tuple().serialize(to)
}

pub(crate) fn deserialize<'de, T: AsTuple, D: Deserializer<'de>>(from: D) -> Result<T, D::Error> {
    T::from_tuple(from)
}

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
