use crate::error::ensure;
use crate::{Array, DType, Result};

/// A function of one element.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Unary {
    Neg,
    Abs,
    /// -1, 0 or 1. NaN and both zeros give 0.
    Sign,
    /// The zero with the element's sign, which adds to the element without changing it.
    SignedZero,
    /// NaN and -0 stay as they are.
    Relu,
    Floor,
    Exp,
    Log,
    Log1p,
    Sqrt,
    Rsqrt,
    Tanh,
    Sigmoid,
    /// The tanh form.
    Gelu,
    GeluExact,
    Erf,
    /// Above 20 it is the element itself, as in PyTorch.
    Softplus,
    Silu,
    Sin,
    Cos,
    Not,
}

impl Unary {
    /// Every function.
    pub const ALL: [Unary; 21] = {
        use Unary::*;
        [
            Neg, Abs, Sign, SignedZero, Relu, Floor, Exp, Log, Log1p, Sqrt, Rsqrt, Tanh, Sigmoid,
            Gelu, GeluExact, Erf, Softplus, Silu, Sin, Cos, Not,
        ]
    };

    /// Whether the function is defined on this dtype. The result has the same dtype.
    pub fn accepts(self, dtype: DType) -> bool {
        match self {
            Unary::Not => dtype == DType::Bool,
            Unary::Neg | Unary::Abs | Unary::Sign | Unary::Relu | Unary::Floor => {
                dtype != DType::Bool
            }
            _ => dtype.is_float(),
        }
    }
}

/// A function of two elements of one dtype.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    Pow,
    /// NaN wins, and the first operand wins a tie.
    Maximum,
    /// NaN wins, and the first operand wins a tie.
    Minimum,
    /// Rounds as in Python. A divisor of zero is a [`Fault`](crate::Fault).
    FloorDiv,
    /// Has the divisor's sign, as in Python. A divisor of zero is a [`Fault`](crate::Fault).
    Rem,
    /// The slope of [`Unary::Gelu`] at the first operand, times the second.
    GeluGrad,
    /// The same for [`Unary::GeluExact`].
    GeluExactGrad,
    /// The same for [`Unary::Silu`].
    SiluGrad,
    Lt,
    Le,
    Gt,
    Ge,
    Eq,
    Ne,
    And,
    Or,
}

impl Binary {
    /// Every function.
    pub const ALL: [Binary; 20] = {
        use Binary::*;
        [
            Add,
            Sub,
            Mul,
            Div,
            Pow,
            Maximum,
            Minimum,
            FloorDiv,
            Rem,
            GeluGrad,
            GeluExactGrad,
            SiluGrad,
            Lt,
            Le,
            Gt,
            Ge,
            Eq,
            Ne,
            And,
            Or,
        ]
    };

    /// The dtype of the result, if the function is defined on operands of this dtype.
    pub fn result(self, dtype: DType) -> Option<DType> {
        use Binary::*;
        match self {
            Lt | Le | Gt | Ge | Eq | Ne => Some(DType::Bool),
            And | Or => (dtype == DType::Bool).then_some(dtype),
            Add | Sub | Mul | Maximum | Minimum => (dtype != DType::Bool).then_some(dtype),
            Div | Pow | GeluGrad | GeluExactGrad | SiluGrad => dtype.is_float().then_some(dtype),
            FloorDiv | Rem => dtype.is_integer().then_some(dtype),
        }
    }
}

impl Array {
    /// Applies `op` to each element.
    pub fn unary(mut self, op: Unary) -> Result<Array> {
        ensure!(op.accepts(self.dtype), "{op:?} is not defined on {self:?}");
        if !self.is_empty() && self.is_writable() {
            self.backend().unary(op, &self, &self)?;
            return Ok(self);
        }
        self.compute(self.dtype, &self.shape, |backend, out| backend.unary(op, &self, out))
    }

    /// Applies `op` to each pair of elements of two arrays that broadcast to `shape`.
    /// One may be `f32` beside 16-bit floats, which decide the result's dtype. `tag` marks any
    /// [`Fault`](crate::Fault).
    pub fn binary(mut self, op: Binary, mut y: Array, shape: &[usize], tag: u32) -> Result<Array> {
        let Some(dtype) = self.dtype.narrower(y.dtype).and_then(|dtype| op.result(dtype)) else {
            let message = format!("{op:?} is not defined on {self:?} and {y:?}");
            return Err(crate::Error::Invalid(message));
        };
        let reusable = |x: &mut Array| x.dtype == dtype && x.shape() == shape && x.is_writable();
        let out = if reusable(&mut self) {
            self.clone()
        } else if reusable(&mut y) {
            y.clone()
        } else {
            Array::scratch(self.device(), dtype, shape)?
        };
        for operand in [&mut self, &mut y] {
            if operand.shape() != shape {
                *operand = operand.broadcast_to(shape)?;
            }
        }
        self.expect(&y, y.dtype, shape)?;
        if !out.is_empty() {
            self.backend().binary(op, [&self, &y], tag, &out)?;
        }
        Ok(out)
    }

    /// Takes from `x` where this array is true, and from `y` elsewhere. All broadcast to `shape`.
    pub fn select(&self, x: &Array, y: &Array, shape: &[usize]) -> Result<Array> {
        let condition = self.broadcast_to(shape)?;
        let (x, y) = (x.broadcast_to(shape)?, y.broadcast_to(shape)?);
        x.expect(&condition, DType::Bool, shape)?;
        x.expect(&y, x.dtype, shape)?;
        x.compute(x.dtype, shape, |backend, out| backend.select([&condition, &x, &y], out))
    }
}
