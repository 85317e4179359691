//! Parallel plans: where the batch and each parameter lie.

use oarlock_core::Placement::{self, Replicate, Shard};
use oarlock_core::{DType, Error, ErrorKind, Layout, Mesh, Result, Tree};

/// Places the batch, and gives each parameter a stored and a compute placement.
///
/// A new plan replicates everything. Each of [`data`](Plan::data), [`fsdp`](Plan::fsdp) and
/// [`tensor`](Plan::tensor) puts one mesh axis to work. The model does not change: its ops follow
/// the placements of their operands.
#[derive(Debug, Clone)]
pub struct Plan {
    mesh: Mesh,
    /// One for each mesh axis.
    roles: Vec<Role>,
}

#[derive(Debug, Clone, PartialEq)]
enum Role {
    Idle,
    Data,
    Fsdp,
    /// Patterns of parameter paths, and the dimension that each shards.
    Tensor(Vec<(String, usize)>),
}

impl Plan {
    /// The plan in which every rank does all the work.
    pub fn new(mesh: &Mesh) -> Plan {
        Plan { mesh: mesh.clone(), roles: vec![Role::Idle; mesh.sizes().len()] }
    }

    /// Shards the rows of the batch along `axis`.
    pub fn data(self, axis: &str) -> Result<Plan> {
        self.assign(axis, Role::Data)
    }

    /// Shards the rows of the batch along `axis`, and also the parameters, their gradients and
    /// their optimizer state. A parameter is gathered only while an op uses it.
    pub fn fsdp(self, axis: &str) -> Result<Plan> {
        self.assign(axis, Role::Fsdp)
    }

    /// Keeps parameters sharded along `axis`, in use too. Each entry has a parameter's path, in
    /// which `*` stands for any one name or index, and the dimension to shard.
    pub fn tensor(self, axis: &str, shards: &[(&str, usize)]) -> Result<Plan> {
        let shards = shards.iter().map(|&(pattern, dim)| (pattern.to_owned(), dim));
        self.assign(axis, Role::Tensor(shards.collect()))
    }

    /// The mesh that the plan is for.
    pub fn mesh(&self) -> &Mesh {
        &self.mesh
    }

    /// The layout of an input whose first dimension has the rows of the batch.
    pub fn batch(&self) -> Layout {
        let placement = |role: &Role| match role {
            Role::Data | Role::Fsdp => Shard(0),
            Role::Idle | Role::Tensor(_) => Replicate,
        };
        self.mesh.place(Vec::from_iter(self.roles.iter().map(placement)))
    }

    /// The layout in which a parameter, its gradient and its optimizer state are kept.
    pub fn stored(&self, path: &str, shape: &[usize]) -> Layout {
        let mut placements = self.in_use(path);
        for (axis, &ranks) in self.mesh.sizes().iter().enumerate() {
            if self.roles[axis] == Role::Fsdp {
                placements[axis] = storage_dim(shape, &placements, ranks).map_or(Replicate, Shard);
            }
        }
        self.mesh.place(placements)
    }

    /// Moves each leaf of a model to its [`stored`](Plan::stored) layout.
    pub fn store<T: Tree>(&self, model: &T) -> Result<T> {
        model.map_leaves(|path, leaf| leaf.reshard(self.stored(path, leaf.shape()).placements()))
    }

    /// The model as its forward pass should see it, with float parameters in `dtype`.
    /// Call it inside the function that is differentiated.
    pub fn compute<T: Tree>(&self, model: &T, dtype: DType) -> Result<T> {
        let leaves = model.leaves();
        for role in &self.roles {
            let Role::Tensor(shards) = role else { continue };
            for (pattern, _) in shards {
                if !leaves.iter().any(|(path, _)| matches(pattern, path)) {
                    return Err(invalid(format!("no parameter's path matches `{pattern}`")));
                }
            }
        }
        model.map_leaves(|path, leaf| {
            let dtype = if leaf.dtype().is_float() { dtype } else { leaf.dtype() };
            leaf.computed_as(dtype, self.in_use(path))
        })
    }

    fn in_use(&self, path: &str) -> Vec<Placement> {
        let placement = |role: &Role| match role {
            Role::Tensor(shards) => {
                let entry = shards.iter().find(|(pattern, _)| matches(pattern, path));
                entry.map_or(Replicate, |&(_, dim)| Shard(dim))
            }
            _ => Replicate,
        };
        self.roles.iter().map(placement).collect()
    }

    fn assign(mut self, name: &str, role: Role) -> Result<Plan> {
        let axis = (self.mesh.names().iter().position(|known| known == name))
            .ok_or_else(|| invalid(format!("the mesh {} has no axis `{name}`", self.mesh)))?;
        if self.roles[axis] != Role::Idle {
            return Err(invalid(format!("the axis `{name}` is already in use")));
        }
        self.roles[axis] = role;
        Ok(self)
    }
}

/// The outermost dimension that cuts about evenly, since its pieces gather with the fewest copies.
/// One that another axis already shards is the last resort.
fn storage_dim(shape: &[usize], placements: &[Placement], ranks: usize) -> Option<usize> {
    (0..shape.len()).min_by_key(|&dim| {
        let size = shape[dim];
        let lopsided = size.next_multiple_of(ranks) - size > size / 16;
        (placements.contains(&Shard(dim)), lopsided.then_some(std::cmp::Reverse(size)))
    })
}

fn matches(pattern: &str, path: &str) -> bool {
    let mut names = path.split('.');
    pattern
        .split('.')
        .all(|wanted| names.next().is_some_and(|name| wanted == "*" || wanted == name))
        && names.next().is_none()
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::Invalid, format!("plan: {message}"))
}
