//! An optimizer of any type, behind a pointer.

use std::any::Any;

use crate::optim::optimizer::{Optimizer, Settings};
use crate::optim::rates::Rates;
use crate::optim::tensors::Tensors;
use crate::{HostValue, Result, Tensor, Tree};

pub(super) type Boxed = Box<dyn AnyOptimizer>;

/// The methods of [`Optimizer`] and [`Tree`], in a form that a trait object can have.
pub(super) trait AnyOptimizer: Any + Send + Sync {
    fn init(&mut self, parameters: &Tensors) -> Result<()>;
    fn update_scaled(&mut self, _: &mut Tensors, _: Tensors, _: &Rates, _: &Tensor) -> Result<()>;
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

    fn update_scaled(
        &mut self,
        parameters: &mut Tensors,
        gradients: Tensors,
        rates: &Rates,
        scale: &Tensor,
    ) -> Result<()> {
        Optimizer::update_scaled(self, parameters, gradients, rates, scale)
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

impl Tree for Boxed {
    fn visit<'a>(&'a self, prefix: &str, visitor: &mut dyn FnMut(&str, &'a Tensor)) {
        (**self).tensors(prefix, visitor);
    }

    fn visit_mut<'a>(&'a mut self, prefix: &str, visitor: &mut dyn FnMut(&str, &'a mut Tensor)) {
        (**self).tensors_mut(prefix, visitor);
    }

    fn visit_host_values(
        &mut self,
        prefix: &str,
        visitor: &mut dyn FnMut(&str, &mut dyn HostValue),
    ) {
        (**self).host_values(prefix, visitor);
    }

    fn difference(&self, other: &Boxed, prefix: &str) -> Option<String> {
        (**self).differs_from(&**other, prefix)
    }
}
