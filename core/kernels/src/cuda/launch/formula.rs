//! Generates elementwise kernels from C++ expressions.

use std::fmt::Write;

use super::opaque;
use crate::cuda::compiler::{Kernel, Unit, unit};
use crate::{Binary, Chain, DType, Distribution, Link, Unary};

static MAP: Unit = unit!("philox", "map");

/// A kernel for `map.cu`.
pub(super) struct Formula {
    pub kernel: Kernel,
    /// The elements that each thread computes.
    pub pack: usize,
}

/// The type of an input or result.
#[derive(Clone, Copy)]
enum Type {
    /// Computed with, after widening.
    Number(DType),
    /// Moved bit for bit.
    Opaque(DType),
    /// A counter, which takes no memory.
    Position,
}

use Type::{Number, Opaque, Position};

impl Formula {
    /// The expression may use the inputs `x0`, `x1` and so on, `constants`, the generator `random`,
    /// the result's type `T` and the functions in `map.cu`. Its value is converted to `T`.
    fn new(expression: &str, inputs: &[Type], result: Type) -> Formula {
        let pack = inputs.iter().map(|input| input.pack()).fold(result.pack(), usize::max);
        let (result, mut parameters, mut readers) = (result.name(), String::new(), String::new());
        for (index, &input) in inputs.iter().enumerate() {
            let (name, operand) = (input.name(), index + 1);
            let _ = write!(parameters, ", Wide<{name}> x{index}");
            let _ = match input {
                Position => write!(readers, ", Counted<{operand}>"),
                _ => write!(readers, ", Stored<{operand}, {name}>"),
            };
        }
        let generated = format!(
            "struct Formula {{ using T = {result}; \
             static auto at(const Constants& constants, Philox& random{parameters}) \
             {{ return {expression}; }} }};"
        );
        let name = format!("map<Formula, {pack}, {result}{readers}>");
        Formula { kernel: Kernel { generated, ..Kernel::new(&MAP, name) }, pack }
    }

    /// The bits of the element are in `constants.integer`.
    pub(super) fn fill(dtype: DType) -> Formula {
        Formula::new("constants.integer", &[], Opaque(dtype))
    }

    pub(super) fn copy(from: DType, to: DType) -> Formula {
        let of = if from == to { Opaque } else { Number };
        Formula::new("x0", &[of(from)], of(to))
    }

    pub(super) fn iota() -> Formula {
        Formula::new("x0", &[Position], Number(DType::I64))
    }

    pub(super) fn random(distribution: Distribution) -> Formula {
        let (expression, dtype) = match distribution {
            Distribution::Bits => ("random.word(x0)", DType::I64),
            Distribution::Uniform => ("random.uniform(x0)", DType::F32),
            Distribution::Normal => ("random.normal(x0)", DType::F32),
        };
        Formula::new(expression, &[Position], Number(dtype))
    }

    /// The threshold is in `constants.integer`, and the scale in `constants.real`.
    pub(super) fn dropout(dtype: DType) -> Formula {
        let expression = "random.word(x1) < constants.integer ? 0 : x0 * (Wide<T>)constants.real";
        Formula::new(expression, &[Number(dtype), Position], Number(dtype))
    }

    pub(super) fn select(dtype: DType) -> Formula {
        let value = Opaque(dtype);
        Formula::new("x0 ? x1 : x2", &[Number(DType::Bool), value, value], value)
    }

    pub(super) fn unary(op: Unary, dtype: DType) -> Formula {
        Formula::new(unary(op), &[Number(dtype)], Number(dtype))
    }

    pub(super) fn binary(op: Binary, operands: [DType; 2], result: DType) -> Formula {
        Formula::new(binary(op), &operands.map(Number), Number(result))
    }

    /// A kernel of its own, since it may have several results. Each link is a variable, and each
    /// function a lambda that gives its operands the usual names.
    pub(super) fn chain(chain: &Chain, inputs: usize) -> Formula {
        let Chain { links, results, .. } = chain;
        let pack = links.iter().map(|&(_, dtype)| super::pack(dtype)).max().unwrap_or(1);
        let (mut reads, mut steps, mut writes) = (String::new(), String::new(), String::new());
        for (index, &(link, dtype)) in links.iter().enumerate() {
            let call = |expression: &str| {
                let arguments = Vec::from_iter(link.operands().map(|it| format!("v{it}")));
                let parameters = Vec::from_iter((0..arguments.len()).map(|it| format!("A x{it}")));
                let (parameters, arguments) = (parameters.join(", "), arguments.join(", "));
                format!(
                    "[]({parameters}) {{ using T = {dtype}; \
                     return (A)widen(convert<T>({expression})); }}({arguments})"
                )
            };
            let value = match link {
                Link::Input(input) => {
                    let operand = results.len() + input;
                    let read = format!("Stored<{operand}, {dtype}>::read<{pack}>(places, left)");
                    let _ = write!(reads, "auto in{index} = {read}; ");
                    format!("in{index}[i]")
                }
                Link::Constant(number) => format!("{number:e}"),
                Link::Cast(_) => call("x0"),
                Link::Unary(op, _) => call(unary(op)),
                Link::Binary(Binary::Add, ..) => call("add_unfused(x0, x1)"),
                Link::Binary(Binary::Sub, ..) => call("add_unfused(x0, -x1)"),
                Link::Binary(op, ..) => call(binary(op)),
                Link::Select(..) => call("x0 ? x1 : x2"),
            };
            let _ = write!(steps, "A v{index} = {value}; ");
        }
        for (operand, &index) in results.iter().enumerate() {
            let dtype = links[index].1;
            let rounded =
                format!("Pack<{dtype}, {pack}>::rounding([&](int i) {{ return out{index}[i]; }})");
            let _ = write!(reads, "A out{index}[{pack}]; ");
            let _ = write!(steps, "out{index}[i] = v{index}; ");
            let _ = write!(writes, "write(places[{operand}], left, {rounded}); ");
        }
        let (operands, number) = (results.len() + inputs, chain.number());
        let generated = format!(
            "KERNEL chain_Formula(const __grid_constant__ Walk<{operands}> walk, Constants) {{ \
             using A = {number}; Place places[{operands}]; \
             i64 left = locate<{pack}>(walk, places); if (left == 0) return; {reads}\n\
             #pragma unroll\nfor (int i = 0; i < {pack}; i++) {{ {steps}}} {writes}}}"
        );
        Formula { kernel: Kernel { generated, ..Kernel::new(&MAP, "chain_Formula".into()) }, pack }
    }
}

impl Type {
    fn name(self) -> &'static str {
        match self {
            Number(dtype) => dtype.name(),
            Opaque(dtype) => opaque(dtype),
            Position => "i64",
        }
    }

    fn pack(self) -> usize {
        match self {
            Number(dtype) | Opaque(dtype) => super::pack(dtype),
            Position => 1,
        }
    }
}

fn unary(op: Unary) -> &'static str {
    match op {
        Unary::Neg => "negate(x0)",
        Unary::Abs => "absolute(x0)",
        Unary::Sign => "sign(x0)",
        Unary::SignedZero => "signed_zero(x0)",
        Unary::Relu => "maximum<Wide<T>>(x0, 0)",
        Unary::Floor => "round_down(x0)",
        Unary::Exp => "exp(x0)",
        Unary::Log => "log(x0)",
        Unary::Log1p => "log1p(x0)",
        Unary::Sqrt => "sqrt(x0)",
        Unary::Rsqrt => "rsqrt(x0)",
        Unary::Tanh => "tanh(x0)",
        Unary::Sigmoid => "sigmoid<T>(x0)",
        Unary::Gelu => "x0 * gelu_gate<T>(x0)",
        Unary::GeluExact => "x0 * normal_cdf(x0)",
        Unary::Erf => "erf(x0)",
        Unary::Softplus => "x0 > 20 ? x0 : log1p(exp(x0))",
        Unary::Silu => "x0 * sigmoid<T>(x0)",
        Unary::Sin => "sin(x0)",
        Unary::Cos => "cos(x0)",
        Unary::Not => "!x0",
    }
}

fn binary(op: Binary) -> &'static str {
    match op {
        Binary::Add => "add(x0, x1)",
        Binary::Sub => "subtract(x0, x1)",
        Binary::Mul => "multiply(x0, x1)",
        Binary::Div => "x0 / x1",
        Binary::Pow => "pow(x0, x1)",
        Binary::Maximum => "maximum(x0, x1)",
        Binary::Minimum => "minimum(x0, x1)",
        Binary::FloorDiv => "divide(x0, x1, constants.faults).quotient",
        Binary::Rem => "divide(x0, x1, constants.faults).remainder",
        Binary::GeluGrad => "gelu_slope<T>(x0) * x1",
        Binary::GeluExactGrad => "gelu_exact_slope(x0) * x1",
        Binary::SiluGrad => "silu_slope<T>(x0) * x1",
        Binary::Lt => "x0 < x1",
        Binary::Le => "x0 <= x1",
        Binary::Gt => "x0 > x1",
        Binary::Ge => "x0 >= x1",
        Binary::Eq => "x0 == x1",
        Binary::Ne => "x0 != x1",
        Binary::And => "x0 && x1",
        Binary::Or => "x0 || x1",
    }
}
