//! Graphs as text.

use oarlock::{
    DType, Result, Shard, Tensor, TensorArray, compile, cond, value_and_grad, while_loop,
};

use crate::support::{counting, on_mesh};

/// Compares a graph, without the comments that give its lines.
#[track_caller]
fn assert_reads(graph: &str, wanted: &str) {
    let lines = graph.lines().map(|line| line.split("  //").next().unwrap());
    let bare = Vec::from_iter(lines).join("\n");
    assert!(bare == wanted.trim(), "the graph reads\n{bare}");
}

#[test]
fn the_logical_graph_has_global_types_and_the_lowered_one_pieces_and_collectives() {
    on_mesh(&[2], |mesh| {
        let step = compile(|[x, w, b]: [Tensor; 3]| {
            let loss = |[w, b]: &[Tensor; 2]| (x.matmul(w)? + b)?.tanh()?.sum_all();
            let (loss, gradients) = value_and_grad(&[w, b], loss)?;
            Ok((gradients, (loss * 2)?))
        });
        let (rows, whole) = (mesh.place([Shard(0)]), mesh.replicated());
        let inputs =
            [counting(&rows, [8, 3], 0)?, counting(&whole, [3, 2], 0)?, counting(&whole, [2], 0)?];
        let logical = step.logical(&inputs)?;
        assert!(logical.contains(&format!("// gradient of matmul at {}:", file!())), "{logical}");
        assert_reads(
            &logical,
            "
graph(%0: f64[8, 3] [Shard(0)], %1: f64[3, 2], %2: f64[2]) {
  %3: f64[8, 2] [Shard(0)] = contract<ab,bc->ac>(%0, %1)
  %4: f64[8, 2] [Shard(0)] = add(%3, %2)
  %5: f64[8, 2] [Shard(0)] = tanh(%4)
  %6: f64[] [Partial] = sum<[0, 1]>(%5)
  %7: f64[] = 1.0
  %8: f64[1, 1] = reshape(%7)
  %9: f64[8, 2] = broadcast_to(%8)
  %10: f64[8, 2] [Shard(0)] = mul(%5, %5)
  %11: f64[] = 1.0
  %12: f64[8, 2] [Shard(0)] = sub(%11, %10)
  %13: f64[8, 2] [Shard(0)] = mul(%9, %12)
  %14: f64[2] [Partial] = sum<[0]>(%13)
  %15: f64[3, 2] [Partial] = contract<ac,ab->bc>(%13, %0)
  %16: f64[] = 2.0
  %17: f64[] [Partial] = mul(%6, %16)
  return %15, %14, %17
}",
        );
        assert_reads(
            &step.lowered(&inputs)?,
            "
graph(%0: f64[4, 3] [Shard(0)], %1: f64[3, 2], %2: f64[2]) {
  %3: f64[4, 2] [Shard(0)] = contract<ab,bc->ac>(%0, %1)
  %4: f64[4, 2] [Shard(0)] = fused<tanh(add(x0, x1))>(%3, %2)
  %5: f64[] [Partial] = sum<[0, 1]>(%4)
  %6: f64[] = 1.0
  %7: f64[1, 1] = reshape(%6)
  %8: f64[8, 2] = broadcast_to(%7)
  %9: f64[4, 2] [Shard(0)] = keep_own(%8)
  %10: f64[4, 2] [Shard(0)] = fused<mul(x1, sub(1.0, mul(x0, x0)))>(%4, %9)
  %11: f64[2] [Partial] = sum<[0]>(%10)
  %12: f64[3, 2] [Partial] = contract<ac,ab->bc>(%10, %0)
  %13: f64[] = 2.0
  %14: f64[] [Partial] = mul(%5, %13)
  %15: f64[2], %16: f64[3, 2] = start all_reduce<a>(%11, %12)
  %17: f64[2], %18: f64[3, 2] = wait(%15, %16)
  return %18, %17, %14
}",
        );
        Ok(())
    });
}

#[test]
fn loops_and_branches_show_their_blocks() {
    on_mesh(&[2], |mesh| {
        let function = compile(|x: Tensor| {
            let body = |mut all: TensorArray| {
                all.push(&cond(&all.length()?.eq(0)?, || x.roll(1, 0), || all.read(0))?)?;
                Ok(all)
            };
            while_loop(TensorArray::new(mesh, DType::F64), |all| all.length()?.lt(3), body)?
                .stack(0)
        });
        let x = counting(&mesh.place([Shard(0)]), [4], 0)?;
        assert_reads(
            &function.with_unknown_size("", 0).lowered(&x)?,
            "
graph(%0: f64[?] [Shard(0)]) {
  %1: array of f64 = constant
  %2: i64[] = 3
  %3: i64[] = 0
  %18: array of f64[?] [Shard(0)], %19: i64[] = while(%1)
    test(%4: i64[], %5: array of f64[?] [Shard(0)]) {
      %6: i64[] = array.length(%5)
      %7: bool[] = lt(%6, %2)
      %8: i64[] = read(%7)
      return %8
    }
    body(%9: i64[], %10: array of f64[?] [Shard(0)]) {
      %11: i64[] = array.length(%10)
      %12: bool[] = eq(%11, %3)
      %13: i64[] = read(%12)
      %16: f64[?] [Shard(0)] = branch(%13)
        arm 0 {
          %14: f64[?] [Shard(0)] = array.read(%10, %3)
          return %14
        }
        arm 1 {
          %15: f64[?] [Shard(0)] = once roll<1 along 0>(%0) with exchange if needed
          return %15
        }
      %17: array of f64[?] [Shard(0)] = array.write(%10, %16, %11)
      return %17
    }
  %20: f64[?, ?] [Shard(1)] = array.stack<0>(%18)
  return %20
}",
        );
        Ok(())
    });
}

#[test]
fn a_kernel_says_that_it_communicates_just_if_it_does() {
    type Op = fn(Tensor) -> Result<Tensor>;
    let ops: [Op; 11] = [
        |x| x.roll(1, 0),
        |x| x.flip(1),
        |x| x.slice(0, 1..),
        |x| x.reshape(-1),
        |x| x.reshape([2, 2, 6]),
        |x| x.max(0),
        |x| x.logsumexp(1),
        |x| x.cumsum(0),
        |x| x.argmax(1),
        |x| x.sum(0),
        |mut x| x.assign_slice(0, ..1, x.slice(0, 3..)?).map(|()| x),
    ];
    crate::support::in_every_layout(2, |layout| {
        for op in ops {
            let (function, x) = (compile(op), counting(layout, [4, 6], 0)?);
            let text = function.lowered(&x)?;
            let (_, table) = layout.mesh().world().explain(|| function.call(x))?;
            for kind in ["exchange", "all_reduce", "all_gather"] {
                let count = table.transfers().iter().filter(|it| it.kind == kind).count();
                assert_eq!(text.contains(kind), count > 0, "{text}{table}");
            }
        }
        Ok(())
    });
}
