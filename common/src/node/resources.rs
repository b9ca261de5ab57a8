//! The four things that quotas count.

use std::{
    iter::Sum,
    ops::{Add, AddAssign, Sub, SubAssign},
};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::base::{
    text::counted,
    units::{Bytes, Cpus, Gpus},
};

words!(Resource {
    Gpus = "gpus",
    GpuMemory = "gpu_memory",
    Cpus = "cpus",
    Memory = "memory",
});

/// An amount of each resource.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Resources {
    pub gpus: Gpus,
    #[serde(rename = "gpu_memory_bytes")]
    pub gpu_memory: Bytes,
    pub cpus: Cpus,
    #[serde(rename = "memory_bytes")]
    pub memory: Bytes,
}

impl Resources {
    pub fn amount(self, resource: Resource) -> u64 {
        match resource {
            Resource::Gpus => self.gpus.0,
            Resource::GpuMemory => self.gpu_memory.0,
            Resource::Cpus => self.cpus.0,
            Resource::Memory => self.memory.0,
        }
    }

    /// Applies `each` to the two amounts of every resource.
    #[must_use]
    pub fn combine(self, other: Self, each: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            gpus: Gpus(each(self.gpus.0, other.gpus.0)),
            gpu_memory: Bytes(each(self.gpu_memory.0, other.gpu_memory.0)),
            cpus: Cpus(each(self.cpus.0, other.cpus.0)),
            memory: Bytes(each(self.memory.0, other.memory.0)),
        }
    }

    #[must_use]
    pub fn times(self, count: u32) -> Self {
        self.combine(self, |amount, _| amount.saturating_mul(count.into()))
    }

    pub fn is_zero(self) -> bool {
        self == Self::default()
    }

    /// The first resource that would pass these limits if `wanted` were added to `held`. A limit of 0
    /// means no limit.
    pub fn exceeded_by(self, held: Self, wanted: Self) -> Option<Resource> {
        Resource::ALL.iter().copied().find(|&resource| {
            let limit = self.amount(resource);
            let total = (held + wanted).amount(resource);
            limit > 0 && wanted.amount(resource) > 0 && total > limit
        })
    }

    /// The amount of one resource in words: `2 GPUs`, `8 GiB of memory`.
    pub fn describe(self, resource: Resource) -> String {
        match resource {
            Resource::Gpus => counted(self.gpus, "GPU"),
            Resource::GpuMemory => format!("{} of GPU memory", self.gpu_memory),
            Resource::Cpus => counted(self.cpus, "CPU"),
            Resource::Memory => format!("{} of memory", self.memory),
        }
    }
}

impl AddAssign for Resources {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl SubAssign for Resources {
    fn sub_assign(&mut self, other: Self) {
        *self = *self - other;
    }
}

impl Add for Resources {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.combine(other, u64::saturating_add)
    }
}

impl Sub for Resources {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.combine(other, u64::saturating_sub)
    }
}

impl Sum for Resources {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::default(), Add::add)
    }
}
