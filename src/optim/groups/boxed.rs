//! An optimizer of any type, behind a pointer.

use std::any::Any;

use crate::optim::optimizer::{Optimizer, Settings, update_scaled};
use crate::optim::rates::Rates;
use crate::optim::tensors::Tensors;
use crate::{HostValue, Result, Tensor};

pub(super) type Boxed = Box<dyn AnyOptimizer>;

/// The methods of [`Optimizer`] and [`Tree`], in a form that a trait object can have.
pub(super) trait AnyOptimizer: Any + Send + Sync {
    fn init(&mut self, parameters: &Tensors) -> Result<()>;
    fn update(&mut self, tensors: &mut Tensors, gradients: Tensors, rates: &Rates) -> Result<()>;
    fn settings(&self) -> Settings;
    fn boxed(&self) -> Boxed;
    fn tensors<'a>(&'a self, prefix: &str, visitor: &mut dyn FnMut(&str, &'a Tensor));
    fn tensors_mut<'a>(&'a mut self, prefix: &str, visitor: &mut dyn FnMut(&str, &'a mut Tensor));
    fn host_values(&mut self, prefix: &str, visitor: &mut dyn FnMut(&str, &mut dyn HostValue));
    fn differs_from(&self, other: &dyn Any, prefix: &str) -> Option<String>;
}

impl<O: Optimizer + Send + Sync + 'static> AnyOptimizer for O {
    fn init(&mut self, parameters: &Tensors) -> Result<()> {
        Optimizer::init(self, parameters)
    }

    fn update(&mut self, tensors: &mut Tensors, gradients: Tensors, rates: &Rates) -> Result<()> {
        update_scaled(self, tensors, gradients, rates)
    }

    fn settings(&self) -> Settings {
        Optimizer::settings(self)
    }

    fn boxed(&self) -> Boxed {
        Box::new(self.clone())
    }

    fn tensors<'a>(&'a self, prefix: &str, visitor: &mut dyn FnMut(&str, &'a Tensor)) {
        self.visit(prefix, visitor);
    }

    fn tensors_mut<'a>(&'a mut self, prefix: &str, visitor: &mut dyn FnMut(&str, &'a mut Tensor)) {
        self.visit_mut(prefix, visitor);
    }

    fn host_values(&mut self, prefix: &str, visitor: &mut dyn FnMut(&str, &mut dyn HostValue)) {
        self.visit_host_values(prefix, visitor);
    }

    fn differs_from(&self, other: &dyn Any, prefix: &str) -> Option<String> {
        other.downcast_ref().map_or(Some(prefix.to_owned()), |it| self.difference(it, prefix))
    }
}

impl Clone for Boxed {
    fn clone(&self) -> Boxed {
        (**self).boxed()
    }
}
