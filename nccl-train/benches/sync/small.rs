//! A thousand small tensors. Every way starts and ends with the gradients in their own buffers.

use anyhow::Result;
use nccl::{DataType, ReduceOp};
use nccl_train::{Parameter, SyncConfig};

use crate::{Finding, Rank, expect_mean, step_in_place};

const REPEATS: usize = 300;

pub fn run(rank: &Rank) -> Result<Finding> {
    // The sizes of biases and of normalisation layers.
    let describe =
        |index: usize| Parameter::new(format!("p{index}"), &[32 << (index % 5)], DataType::F32);
    let model = Vec::from_iter((0..1000).map(describe));

    let mut gradients = rank.gradients(&model)?;
    let each = rank.time(REPEATS, || {
        let reduce = |gradient| {
            rank.comm
                .all_reduce_in_place(gradient, ReduceOp::Avg)
                .enqueue()
        };
        gradients.iter_mut().try_for_each(reduce)
    })?;
    expect_mean(&gradients[999].to_vec()?)?;

    let mut gradients = rank.gradients(&model)?;
    let mut sync = rank.sync(&model, &SyncConfig::default())?;
    let bucketed = rank.time(REPEATS, || {
        let views = gradients.iter().map(|g| Some(g.view().into_dyn()));
        sync.submit_all(&Vec::from_iter(views))?;
        sync.finish()?;
        let views = gradients.iter_mut().map(|g| Some(g.view_mut().into_dyn()));
        sync.copy_gradients(&mut Vec::from_iter(views))
    })?;
    expect_mean(&gradients[999].to_vec()?)?;

    let in_place = rank.time(REPEATS, || step_in_place(&mut sync))?;
    Ok(Finding {
        title: "1,000 tensors of 32 to 512 f32".into(),
        times: vec![
            ("an all-reduce per tensor, one wait", each),
            ("buckets, copied in and out", bucketed),
            ("buckets as the gradients' storage", in_place),
        ],
        ratio: ("per tensor / buckets with copies", each / bucketed),
        aim: 5.0,
    })
}
