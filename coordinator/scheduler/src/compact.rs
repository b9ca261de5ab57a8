//! Figures that every attempt stores, as lists without their keys: a job of 1,024 tasks must fit one record.
//! A figure that is added goes at the end, and needs a new stored format.

use remuda_common::{job::resource_usage::ResourceUsage, node::score::ScoreParts};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub(crate) trait Listed: Sized {
    fn list(&self) -> impl Serialize;
    fn unlist<'de, D: Deserializer<'de>>(from: D) -> Result<Self, D::Error>;
}

macro_rules! listed {
    ($name:ident: $($field:ident),+) => {
        impl Listed for $name {
            fn list(&self) -> impl Serialize {
                ($(self.$field),+)
            }

            fn unlist<'de, D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                Deserialize::deserialize(from).map(|($($field),+)| Self { $($field),+ })
            }
        }
    };
}

listed!(ScoreParts: learnt, starts, pulls, transfers, load, cached);
listed!(
    ResourceUsage: sampled_s, peak_cpus, peak_memory_bytes, peak_gpu_memory_bytes, peak_gpu_percent,
    mean_gpu_percent, gpus_used, measured_gpu_ms, used_gpu_ms, mean_received_bytes_per_s,
    before_busy_s, after_busy_s, had_company
);

impl<T: Listed> Listed for Option<Box<T>> {
    fn list(&self) -> impl Serialize {
        self.as_deref().map(T::list)
    }

    fn unlist<'de, D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Present<T: Listed>(#[serde(deserialize_with = "T::unlist")] T);

        Ok(Option::deserialize(from)?.map(|Present(value)| Box::new(value)))
    }
}

pub(crate) fn serialize<S: Serializer>(value: &impl Listed, to: S) -> Result<S::Ok, S::Error> {
    value.list().serialize(to)
}

pub(crate) fn deserialize<'de, T: Listed, D: Deserializer<'de>>(from: D) -> Result<T, D::Error> {
    T::unlist(from)
}

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
