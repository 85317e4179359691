use std::fmt;
use std::sync::Arc;

use oarlock_kernels::Dims;

use crate::error::{Site, ensure};
use crate::spmd::Communicator;
use crate::spmd::stage::Stage;
use crate::{Error, Layout, Placement, Result, World};

/// The ranks of a job as a grid with named axes. [`World::mesh`] makes one.
#[derive(Clone, derive_more::Debug)]
#[debug("Mesh({})", self)]
pub struct Mesh(Arc<Grid>);

#[derive(Clone)]
struct Grid {
    world: World,
    names: Vec<String>,
    sizes: Dims,
    coordinates: Dims,
    /// For each axis with several ranks, those that differ from this rank only along it.
    lines: Vec<Option<Arc<dyn Communicator>>>,
    stage: Option<Stage>,
}

impl Mesh {
    /// The layout with these placements, one for each axis. Tensors are created from it.
    pub fn place(&self, placements: impl AsRef<[Placement]>) -> Layout {
        Layout { mesh: self.clone(), placements: placements.as_ref().into() }
    }

    /// The layout in which every rank holds the whole tensor.
    pub fn replicated(&self) -> Layout {
        let placements = self.sizes().iter().map(|_| Placement::Replicate).collect();
        Layout { mesh: self.clone(), placements }
    }

    /// The job that this mesh arranges.
    pub fn world(&self) -> &World {
        &self.0.world
    }

    /// The name of each axis.
    pub fn names(&self) -> &[String] {
        &self.0.names
    }

    /// The number of ranks along each axis.
    pub fn sizes(&self) -> &[usize] {
        &self.0.sizes
    }

    /// This rank's index along each axis.
    pub fn coordinates(&self) -> &[usize] {
        &self.0.coordinates
    }

    /// The ranks at one index of an axis, as a mesh in which that axis has size 1: a stage of a
    /// pipeline. It does not communicate.
    ///
    /// Every rank still runs every op, but those outside a tensor's mesh hold only its type. An op
    /// runs on the latest stage among those of its operands, and the others are sent there.
    pub fn stage(&self, axis: &str, index: usize) -> Result<Mesh> {
        let stage = self.virtual_stage(axis, index)?;
        match stage.as_stage().is_some_and(|it| it.coordinate() == index) {
            true => Ok(stage),
            false => Err(self.no_stage(axis, index)),
        }
    }

    /// A [`stage`](Mesh::stage) of an interleaved pipeline, which goes round the axis several times.
    /// Along an axis of two ranks, stages 0 and 2 have the same ranks, and 1 comes between them.
    pub fn virtual_stage(&self, axis: &str, index: usize) -> Result<Mesh> {
        let position = self.names().iter().position(|name| name == axis);
        let axis = position
            .filter(|_| self.0.stage.is_none())
            .ok_or_else(|| self.no_stage(axis, index))?;
        let mut grid = Grid::clone(&self.0);
        (grid.sizes[axis], grid.coordinates[axis], grid.lines[axis]) = (1, 0, None);
        grid.stage = Some(Stage { whole: self.clone(), axis, index });
        Ok(Mesh(Arc::new(grid)))
    }

    fn no_stage(&self, axis: &str, index: usize) -> Error {
        Error::invalid(format!("the mesh {self} has no stage {index} along `{axis}`"))
    }

    pub(crate) fn as_stage(&self) -> Option<&Stage> {
        self.0.stage.as_ref()
    }

    pub(crate) fn new(world: &World, axes: Vec<(String, usize)>, site: Site) -> Result<Mesh> {
        let (names, sizes): (Vec<String>, Dims) = axes.into_iter().unzip();
        ensure!(!sizes.is_empty(), "there must be at least one axis");
        let ranks = sizes.iter().fold(1usize, |ranks, &size| ranks.saturating_mul(size));
        ensure!(
            ranks == world.size(),
            "{} has {ranks} ranks, but the job has {}",
            describe(&names, &sizes),
            world.size()
        );
        for (axis, name) in names.iter().enumerate() {
            ensure!(!names[..axis].contains(name), "two axes are named `{name}`");
        }
        let coordinates = coordinates_of(world.rank(), &sizes);
        let line = |axis: usize| match sizes[axis] {
            1 => Ok(None),
            size if size == ranks => Ok(Some(world.communicator().clone())),
            size => {
                let stride: usize = sizes[axis + 1..].iter().product();
                let first = world.rank() - coordinates[axis] * stride;
                let members: Vec<usize> = (0..size).map(|index| first + index * stride).collect();
                world.communicator().split(&members, site).map(Some)
            }
        };
        let lines = (0..sizes.len()).map(line).collect::<Result<_>>()?;
        Ok(Mesh(Arc::new(Grid {
            world: world.clone(),
            names,
            sizes,
            coordinates,
            lines,
            stage: None,
        })))
    }

    /// The mesh of local pieces: this rank alone, with no axes.
    pub(crate) fn alone(world: &World) -> Mesh {
        let (sizes, coordinates) = (Dims::new(), Dims::new());
        let (names, lines) = (Vec::new(), Vec::new());
        Mesh(Arc::new(Grid { world: world.clone(), names, sizes, coordinates, lines, stage: None }))
    }

    pub(crate) fn is_alone(&self) -> bool {
        self.sizes().is_empty()
    }

    /// The ranks along one axis, unless this rank is the only one.
    pub(crate) fn line(&self, axis: usize) -> Option<&dyn Communicator> {
        self.0.lines[axis].as_deref()
    }

    /// The ranks along an axis that has several.
    pub(crate) fn shared_line(&self, axis: usize) -> &Arc<dyn Communicator> {
        self.0.lines[axis].as_ref().expect("no transfer is planned along an axis of one rank")
    }
}

/// The coordinates of every rank of a grid, in rank order: the last varies fastest.
pub fn all_coordinates(sizes: &[usize]) -> impl Iterator<Item = Dims> {
    (0..sizes.iter().product()).map(|rank| coordinates_of(rank, sizes))
}

fn coordinates_of(mut rank: usize, sizes: &[usize]) -> Dims {
    let mut coordinates = Dims::from(sizes);
    for coordinate in coordinates.iter_mut().rev() {
        (*coordinate, rank) = (rank % *coordinate, rank / *coordinate);
    }
    coordinates
}

fn describe(names: &[String], sizes: &[usize]) -> String {
    let axes: Vec<_> = names.iter().zip(sizes).map(|(name, n)| format!("{name}={n}")).collect();
    axes.join(",")
}

impl PartialEq for Mesh {
    fn eq(&self, other: &Mesh) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
            || (self.world().is(other.world())
                && (self.names(), self.sizes()) == (other.names(), other.sizes())
                && self.0.stage == other.0.stage)
    }
}

impl fmt::Display for Mesh {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0.stage {
            Some(Stage { whole, index, .. }) => write!(f, "stage {index} of {whole}"),
            None if self.is_alone() => f.write_str("this rank alone"),
            None => f.write_str(&describe(self.names(), self.sizes())),
        }
    }
}
