//! Runs the bodies of a step's micro-batches.
//!
//! In a pipeline, a body is cut into chunks: a pass on one stage, or a send. Several micro-batches
//! are then under way at once, and each keeps its values while the others take their turns.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{Executor, Observer};
use crate::graph::{Action, Block, Node, Timetable, Value};
use crate::spmd::stage::send;
use crate::tensor::symbolic::SymInt;
use crate::{Result, Tensor};

#[derive(Default)]
struct Chunk<'a> {
    nodes: &'a [Node],
    is_send: bool,
    /// Its stage, and whether it is of the backward pass.
    pass: Option<(usize, bool)>,
    /// Of the values that micro-batches hand on, those that it is the first to need, and those that
    /// it is the last to touch.
    takes: Vec<usize>,
    gives: Vec<usize>,
}

/// A micro-batch, with the values that it has between its turns.
struct Instance<'a> {
    body: &'a Block,
    values: Vec<(Value, Tensor)>,
}

struct Turn<'a> {
    /// Even for work, and odd for what that sends on.
    time: usize,
    instance: usize,
    chunk: &'a Chunk<'a>,
}

impl Executor<'_> {
    pub(super) fn micro_batches(
        &mut self,
        bodies: &[Block],
        runs: &[Range<usize>],
        timetable: &Timetable,
        mut observer: Observer,
    ) -> Result<Vec<Tensor>> {
        let chunks = Vec::from_iter(bodies.iter().map(|body| chunks(body, timetable.stages > 1)));
        let (mut instances, mut turns, mut ready) = (Vec::new(), Vec::new(), Vec::new());
        for ((body, run), chunks) in bodies.iter().zip(runs).zip(&chunks) {
            for micro_batch in run.clone().take(if observer.is_some() { 1 } else { run.len() }) {
                let (mut time, mut given) = (0, vec![0; body.results.len()]);
                for chunk in chunks {
                    let own = chunk.pass.map_or(0, |(stage, backward)| {
                        timetable.tick(stage, micro_batch, backward)
                    });
                    time =
                        chunk.takes.iter().map(|&it| ready[it]).fold(time.max(2 * own), usize::max);
                    time = if chunk.is_send { time | 1 } else { time.next_multiple_of(2) };
                    chunk.gives.iter().for_each(|&it| given[it] = time);
                    turns.push(Turn { time, instance: instances.len(), chunk });
                }
                let number = &body.params[0];
                let values = vec![(
                    number.value,
                    SymInt::size(micro_batch).tensor(&number.spec.layout.mesh),
                )];
                instances.push(Instance { body, values });
                ready = given;
            }
        }
        // A dry run charges each send to its own stage, and has no use for the order.
        let is_real = observer.is_none();
        turns.sort_by_key(|turn| if is_real { turn.time } else { 0 });

        let mut results = vec![None; ready.len()];
        for turns in turns.chunk_by(|a, b| is_real && a.sends_with(b)) {
            let mut sent = match turns {
                [_] => None,
                _ => Some(self.send_together(turns, &mut instances)?.into_iter()),
            };
            for &Turn { instance, chunk, .. } in turns {
                let (body, mut own) =
                    (instances[instance].body, self.enter(&mut instances[instance]));
                match &mut sent {
                    Some(sent) => {
                        let node = &chunk.nodes[0];
                        self.store(&node.results, sent.take(node.results.len()).collect());
                        self.forget(&node.releases);
                    }
                    None => self.nodes(chunk.nodes, observer.as_deref_mut())?,
                }
                let given = Vec::from_iter(chunk.gives.iter().map(|&it| body.results[it]));
                for (&index, tensor) in chunk.gives.iter().zip(self.load(&given)) {
                    match instances.get_mut(instance + 1) {
                        Some(next) => next.values.push((next.body.params[1 + index].value, tensor)),
                        None => results[index] = Some(tensor),
                    }
                }
                self.forget(&Vec::from_iter(
                    given.into_iter().filter(|it| body.releases.contains(it)),
                ));
                own.extend(chunk.nodes.iter().filter(|node| !node.once).flat_map(Node::values));
                self.leave(&mut instances[instance], own);
            }
        }
        Ok(results.into_iter().flatten().collect())
    }

    /// One exchange for the sends of several micro-batches uses both ways of a link at once.
    fn send_together(&mut self, turns: &[Turn], instances: &mut [Instance]) -> Result<Vec<Tensor>> {
        let (mut operands, mut meshes) = (Vec::new(), Vec::new());
        for &Turn { instance, chunk, .. } in turns {
            let (node, own) = (&chunk.nodes[0], self.enter(&mut instances[instance]));
            operands.extend(self.load(&node.operands));
            meshes.extend(node.results.iter().map(|it| &it.spec.layout.mesh));
            self.forget(&node.consumes);
            self.leave(&mut instances[instance], own);
        }
        let first = &turns[0].chunk.nodes[0];
        let _call = first.call.map(|call| self.world.enter(call));
        self.world
            .with_policy(first.policy, || send(operands, &meshes))
            .map_err(|error| first.blame(error))
    }

    /// Puts the values of a micro-batch in their slots, and returns their names.
    fn enter(&mut self, instance: &mut Instance) -> Vec<Value> {
        let restore = |(value, tensor): (Value, Tensor)| {
            self.slots[value.index] = Some(tensor);
            value
        };
        instance.values.drain(..).map(restore).collect()
    }

    fn leave(&mut self, instance: &mut Instance, own: Vec<Value>) {
        instance
            .values
            .extend(own.into_iter().filter_map(|it| Some((it, self.slots[it.index].take()?))));
    }
}

impl Turn<'_> {
    fn sends_with(&self, next: &Turn) -> bool {
        let dtype = |turn: &Turn| {
            let node = turn.chunk.nodes.first().filter(|it| turn.chunk.is_send && !it.once)?;
            turn.chunk.takes.is_empty().then_some(node.results[0].spec.ty.dtype)
        };
        self.time == next.time
            && self.instance != next.instance
            && dtype(self).is_some()
            && dtype(self) == dtype(next)
    }
}

/// A node of the whole mesh goes with the nodes before it.
fn chunks(body: &Block, is_pipeline: bool) -> Vec<Chunk<'_>> {
    let (mut chunks, mut start) = (vec![Chunk::default()], 0);
    let mut touches = BTreeMap::<Value, [usize; 2]>::new();
    let mut staged = BTreeMap::new();
    for (position, node) in body.nodes.iter().enumerate() {
        let is_move = matches!(node.action, Action::Send);
        // What comes from the whole mesh is on its stage already.
        let is_send =
            is_pipeline && is_move && node.operands.iter().any(|it| staged.get(it) == Some(&true));
        let pass =
            node.stage().zip(node.task.map(|it| it.backward)).filter(|_| is_pipeline && !is_move);
        staged.extend(
            node.results.iter().map(|it| (it.value, it.spec.layout.mesh.stage_index().is_some())),
        );
        let last = &chunks[chunks.len() - 1];
        if is_send || last.is_send || pass.zip(last.pass).is_some_and(|(own, last)| own != last) {
            chunks.push(Chunk { is_send, ..Chunk::default() });
            start = position;
        }
        let index = chunks.len() - 1;
        (chunks[index].nodes, chunks[index].pass) =
            (&body.nodes[start..=position], chunks[index].pass.or(pass));
        node.uses()
            .chain(node.values())
            .for_each(|it| touches.entry(it).or_insert([index; 2])[1] = index);
    }
    let touch = |value: &Value, end: usize| touches.get(value).map_or(0, |it| it[end]);
    (body.params[1..].iter().enumerate())
        .for_each(|(index, it)| chunks[touch(&it.value, 0)].takes.push(index));
    body.results.iter().enumerate().for_each(|(index, it)| chunks[touch(it, 1)].gives.push(index));
    chunks
}
