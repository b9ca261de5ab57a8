//! An exact share of a GPU, whether it was asked for as a fraction or as an amount of memory.

use std::{
    iter::Sum,
    ops::{Add, Sub, SubAssign},
};

use remuda_common::base::units::{Bytes, Gpus};

/// A share of one GPU, or the sum of the shares on one node.
///
/// The unit is so fine that it stands for less than a thousandth of a byte of any card. So amounts
/// of memory fit on a card exactly when their shares do. Users, quotas and agents see [`Gpus`].
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct GpuShare(pub u64);

impl GpuShare {
    pub const NONE: Self = Self(0);
    /// The smallest share that a task gets.
    pub const THOUSANDTH: Self = Self(1 << 40);
    pub const WHOLE: Self = Self(1000 * Self::THOUSANDTH.0);

    /// A fraction of one GPU. More than one GPU counts as one.
    pub fn of_fraction(gpus: Gpus) -> Self {
        Self(gpus.min(Gpus::whole(1)).0 * Self::THOUSANDTH.0)
    }

    /// The share that `memory` is of a card with `card_memory`.
    pub fn of_memory(memory: Bytes, card_memory: Bytes) -> Self {
        Self(Bytes(Self::WHOLE.0).share(memory.0, card_memory.0).0).min(Self::WHOLE)
    }

    #[must_use]
    pub fn times(self, count: u64) -> Self {
        Self(self.0.saturating_mul(count))
    }

    /// The share in thousandths. Rounding down keeps the shares of one GPU from adding up to more
    /// than one.
    pub fn rounded_down(self) -> Gpus {
        Gpus(self.0 / Self::THOUSANDTH.0)
    }

    pub fn rounded_up(self) -> Gpus {
        Gpus(self.0.div_ceil(Self::THOUSANDTH.0))
    }

    /// The share in thousandths, for estimates of waste.
    pub fn thousandths(self) -> f64 {
        self.rounded_down().0 as f64
    }

    /// This share of a card's memory. It is the inverse of [`Self::of_memory`].
    pub fn memory_of(self, card_memory: Bytes) -> Bytes {
        let rounded_down = card_memory.share(self.0, Self::WHOLE.0);
        let is_fraction = self.0.is_multiple_of(Self::THOUSANDTH.0);
        if is_fraction || Self::of_memory(rounded_down, card_memory) == self {
            rounded_down
        } else {
            rounded_down + Bytes(1)
        }
    }
}

impl Add for GpuShare {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl Sub for GpuShare {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl SubAssign for GpuShare {
    fn sub_assign(&mut self, other: Self) {
        *self = *self - other;
    }
}

impl Sum for GpuShare {
    fn sum<I: Iterator<Item = Self>>(shares: I) -> Self {
        shares.fold(Self::NONE, Add::add)
    }
}

/// What a grant records of its share of a GPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct GrantedShare {
    pub fraction: Gpus,
    pub memory: Bytes,
}

impl GrantedShare {
    /// The exact share of a card with this much memory. One of the two amounts is what the task
    /// asked for, and the other was rounded down from it.
    pub fn exactly(self, card_memory: Option<Bytes>) -> GpuShare {
        let by_fraction = GpuShare::of_fraction(self.fraction);
        match card_memory {
            Some(card_memory) if by_fraction < GpuShare::WHOLE => {
                by_fraction.max(GpuShare::of_memory(self.memory, card_memory))
            }
            _ => by_fraction,
        }
    }
}
