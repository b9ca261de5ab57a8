//! PID 1 of a simulated container. It runs the real guard of the fence, whether or not the agent is
//! alive. Its command writes to the shared disk whenever it is not frozen and can reach the disk.

use std::time::Duration;

use remuda_common::base::ids::AttemptId;
use remuda_wire::fence::{Guard, Look, Verdict};

use super::is_in_effect;
use crate::fault_sim::world::World;

/// A look at the shared disk that has not returned yet.
#[derive(Clone, Copy)]
struct PendingLook {
    began_at: Duration,
    /// What the disk has answered, if it has. The answer may be out of date when it arrives.
    answer: Option<Look>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Command {
    NotStarted,
    Running,
    Frozen,
}

struct Init {
    node: usize,
    id: AttemptId,
    guard: Guard,
    look: Option<PendingLook>,
    command: Command,
}

impl World {
    pub(super) fn start_init(&mut self, node: usize, id: AttemptId) {
        let guard = Guard::new(self.uptime(), self.nodes[node].directories[&id].lease);
        Init { node, id, guard, look: None, command: Command::NotStarted }.tick(self);
    }
}

impl Init {
    fn tick(mut self, world: &mut World) {
        let node = &world.nodes[self.node];
        if !node.containers.get(&self.id).is_some_and(|container| container.is_running()) {
            return;
        }
        let directory = &node.directories[&self.id];
        let mark = directory.mark.clone();
        let has_disk = !is_in_effect(node.disk_is_down_until);
        self.guard.on_lease(world.uptime(), directory.lease);
        // The command has run until now, so it writes before the init acts.
        self.write(world, has_disk);
        self.look(world, has_disk, &mark);

        match (self.guard.verdict(world.uptime()), self.command) {
            (Verdict::Kill, _) => {
                world.count("containers killed by their marks");
                world.marks.remove(&mark);
                return world.kill_from_within(self.node, self.id);
            }
            (Verdict::Freeze, Command::Running) => {
                world.on_container_freeze(self.node, self.id);
                self.command = Command::Frozen;
            }
            (Verdict::Freeze, _) => {}
            (Verdict::Run, command) => {
                if command == Command::Frozen {
                    world.count("containers thawed");
                }
                self.command = Command::Running;
                self.write(world, has_disk);
            }
        }
        world.after(self.guard.tick(), move |world| self.tick(world));
    }

    fn write(&self, world: &mut World, has_disk: bool) {
        if self.command == Command::Running && has_disk {
            world.on_shared_write(self.id);
        }
    }

    /// A look reads the disk in one tick, and returns in a later one. It hangs while the disk is down.
    fn look(&mut self, world: &World, has_disk: bool, mark: &str) {
        let now = world.uptime();
        if has_disk && let Some(PendingLook { began_at, answer: Some(answer) }) = self.look {
            self.guard.on_look(began_at, answer);
            self.look = None;
        }
        if self.look.is_none() && self.guard.is_look_due(now) {
            self.look = Some(PendingLook { began_at: now, answer: None });
        }
        if has_disk && let Some(look) = &mut self.look {
            look.answer = Some(if world.marks.contains(mark) { Look::Marked } else { Look::Clear });
        }
    }
}
