//! Telling the back end which compiled graph is running, so that it can check its collectives once.

use crate::World;

/// The run ends when this is dropped. Neither its start nor its end communicates.
#[must_use]
pub(crate) struct GraphRun<'a>(&'a World);

impl GraphRun<'_> {
    pub fn start(world: &World, id: usize) -> GraphRun<'_> {
        world.communicator().enter_graph(id);
        GraphRun(world)
    }
}

impl Drop for GraphRun<'_> {
    fn drop(&mut self) {
        self.0.communicator().leave_graph();
    }
}
