//! The order of a job's roles. Those that start together are a stage, and a stage is one gang.

use super::JobSpec;
use crate::base::{
    error::{UserError, closest},
    ids::RoleName,
};

impl JobSpec {
    fn position_of(&self, name: &RoleName) -> Option<usize> {
        self.roles.iter().position(|role| role.name == *name)
    }

    /// Each role's first stage, which is the length of the longest chain of roles before it.
    fn first_stages(&self) -> Vec<u32> {
        let mut stages = vec![0; self.roles.len()];
        // Each round lengthens the known chains by one role, and only roles that wait are in chains.
        let waiting_roles = self.roles.iter().filter(|role| !role.after.is_empty()).count();
        for _ in 0..=waiting_roles {
            for (position, role) in self.roles.iter().enumerate() {
                let before = role.after.iter().filter_map(|name| self.position_of(name));
                stages[position] = before.map(|other| stages[other] + 1).max().unwrap_or(0);
            }
        }
        stages
    }

    pub fn last_stage(&self) -> u32 {
        self.first_stages().into_iter().max().unwrap_or(0)
    }

    /// The positions of the roles that run in a stage. An auxiliary role is in its first stage and in every later one.
    pub fn roles_of_stage(&self, stage: u32) -> Vec<usize> {
        let mut positions = Vec::new();
        for (position, first) in self.first_stages().into_iter().enumerate() {
            if first == stage || (first < stage && self.roles[position].auxiliary) {
                positions.push(position);
            }
        }
        positions
    }

    /// Whether a stage waits for this task. The stage is over when all such tasks have succeeded.
    pub fn is_awaited(&self, stage: u32, role: usize, index: u32) -> bool {
        match &self.lead {
            // The other tasks only hold their nodes for `srun`.
            _ if self.slurm.is_some() => index == 0,
            Some(lead) if stage == self.last_stage() => self.roles[role].name == *lead,
            _ => !self.roles[role].auxiliary,
        }
    }

    fn require_role(&self, name: &RoleName) -> Result<usize, UserError> {
        self.position_of(name).ok_or_else(|| {
            let known: Vec<_> = self.roles.iter().map(|role| role.name.as_str()).collect();
            UserError::new(format!("there is no role {name}")).hint(
                match closest(name.as_str(), known.iter().copied()) {
                    Some(likely) => format!("did you mean {likely}?"),
                    None => format!("the roles are {}", known.join(", ")),
                },
            )
        })
    }

    /// The roles of a cycle, with the first again at the end.
    fn cycle(&self) -> Option<Vec<&str>> {
        // Roles that wait for no remaining role cannot be on a cycle, so they are removed.
        let mut left: Vec<_> = self.roles.iter().collect();
        while let Some(free) =
            left.iter().position(|role| left.iter().all(|other| !role.after.contains(&other.name)))
        {
            left.remove(free);
        }
        let mut path = vec![*left.first()?];
        loop {
            let next = *left
                .iter()
                .find(|other| path.last().is_some_and(|last| last.after.contains(&other.name)))?;
            if let Some(start) = path.iter().position(|role| role.name == next.name) {
                return Some(
                    path[start..].iter().chain([&next]).map(|role| role.name.as_str()).collect(),
                );
            }
            path.push(next);
        }
    }

    pub(super) fn check_stages(&self) -> Result<(), UserError> {
        for name in self.roles.iter().flat_map(|role| &role.after).chain(&self.lead) {
            if self.roles[self.require_role(name)?].auxiliary {
                return Err(UserError::new(format!(
                    "{name} is auxiliary, so it can neither lead nor be waited for"
                )));
            }
        }
        if let Some(cycle) = self.cycle() {
            return Err(UserError::new(format!(
                "the roles form a cycle: {}",
                cycle.join(" after ")
            ))
            .hint("remove one `after`"));
        }
        let last = self.roles_of_stage(self.last_stage());
        if last.iter().all(|role| self.roles[*role].auxiliary) {
            return Err(UserError::new("auxiliary roles would run with no other role to serve")
                .hint("remove `auxiliary` from the role that does the work"));
        }
        match &self.lead {
            Some(lead) if !last.contains(&self.require_role(lead)?) => {
                Err(UserError::new(format!("the lead role {lead} ends before other roles start"))
                    .hint("the job ends with its lead, so name one of the last roles"))
            }
            _ => Ok(()),
        }
    }
}
