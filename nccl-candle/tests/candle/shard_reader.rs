//! The oracle is candle's `narrow` of the whole tensor.

use std::fs;
use std::path::{Path, PathBuf};

use candle_core::{DType, Device::Cpu, Result, Tensor};
use candle_nn::var_builder::Shard;
use nccl::ErrorKind::InvalidArgument;
use nccl_candle::ShardReader;

use crate::support::{expect_error, values};

fn write(folder: &Path, file: &str, name: &str, tensor: &Tensor) -> PathBuf {
    let path = folder.join(file);
    tensor.save_safetensors(name, &path).unwrap();
    path
}

fn shard(dim: usize, rank: usize, world_size: usize) -> Shard {
    Shard {
        dim,
        rank,
        world_size,
    }
}

#[test]
fn parts_along_any_dimension_make_up_the_tensor() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let cube = Tensor::arange(0f32, 120.0, &Cpu)?.reshape((4, 5, 6))?;
    let empty = Tensor::zeros((3, 0, 2), DType::F32, &Cpu)?;
    let files = [
        write(folder.path(), "a", "cube", &cube.to_dtype(DType::F16)?),
        write(folder.path(), "b", "empty", &empty),
        write(folder.path(), "c", "scalar", &Tensor::new(7f64, &Cpu)?),
    ];
    let weights = ShardReader::var_builder(&files, DType::F32, &Cpu)?;
    for (name, whole) in [("cube", &cube), ("empty", &empty)] {
        for (dim, ranks) in (0..3).flat_map(|dim| [1, 2, 4, 7].map(|ranks| (dim, ranks))) {
            let mut start = 0;
            for rank in 0..ranks {
                let part = weights.get_with_hints(whole.shape(), name, shard(dim, rank, ranks))?;
                let len = (whole.dim(dim)? + ranks - 1 - rank) / ranks;
                let expected = whole.narrow(dim, start, len)?;
                assert_eq!((part.dtype(), part.dims()), (DType::F32, expected.dims()));
                if expected.elem_count() > 0 {
                    assert_eq!(values(&part), values(&expected));
                }
                start += len;
            }
            assert_eq!(start, whole.dim(dim)?);
        }
    }
    assert_eq!(weights.get((), "scalar")?.to_scalar::<f32>()?, 7.0);
    assert_eq!(values(&weights.get_unchecked("cube")?), values(&cube));
    assert!(weights.contains_tensor("cube") && !weights.contains_tensor("ball"));
    Ok(())
}

#[test]
fn a_tensor_or_part_that_does_not_exist_is_named() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let tensor = Tensor::ones((2, 3), DType::F32, &Cpu)?;
    let file = write(folder.path(), "model", "w", &tensor);
    let weights = ShardReader::var_builder(&[&file], DType::F32, &Cpu)?;
    for (dims, name, part, phrase) in [
        ((2, 3), "v", shard(0, 0, 2), "no tensor v"),
        ((1, 3), "w", shard(0, 0, 2), "it is [2, 3], not [1, 3]"),
        ((2, 3), "w", shard(2, 0, 2), "no dimension 2"),
        ((2, 3), "w", shard(0, 2, 2), "no rank 2 of 2"),
        ((2, 3), "w", shard(0, 0, 0), "no rank 0 of 0"),
    ] {
        let outcome = weights.get_with_hints(dims, name, part);
        expect_error(outcome, InvalidArgument, &[phrase, "model"]);
    }
    let twice = ShardReader::var_builder(&[&file, &file], DType::F32, &Cpu);
    expect_error(twice, InvalidArgument, &["w is in both"]);
    Ok(())
}

/// The format allows it, as the zero comes first. candle's strides would overflow.
#[test]
fn an_empty_tensor_with_impossible_dimensions_is_an_error() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (file, huge) = (folder.path().join("model"), usize::MAX / 2);
    let header =
        format!(r#"{{"w":{{"dtype":"F32","shape":[0,{huge},{huge}],"data_offsets":[0,0]}}}}"#);
    let prefix = (header.len() as u64).to_le_bytes();
    fs::write(&file, [&prefix, header.as_bytes()].concat())?;
    let weights = ShardReader::var_builder(&[&file], DType::F32, &Cpu)?;
    let outcome = weights.get_unchecked("w");
    expect_error(outcome, InvalidArgument, &["cannot read w", "too large"]);
    Ok(())
}

#[test]
fn a_cut_or_altered_file_is_an_error() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let tensor = Tensor::ones((2, 3), DType::F32, &Cpu)?;
    let file = write(folder.path(), "model", "w", &tensor);
    let (good, open) = (fs::read(&file)?, || {
        ShardReader::var_builder(&[&file], DType::F32, &Cpu)
    });
    for len in 0..good.len() {
        fs::write(&file, &good[..len])?;
        expect_error(open(), InvalidArgument, &["cannot read", "model"]);
    }
    for index in 0..good.len() - 4 * tensor.elem_count() {
        let mut altered = good.clone();
        altered[index] ^= 0x01;
        fs::write(&file, altered)?;
        let outcome = open().and_then(|weights| weights.get((2, 3), "w"));
        expect_error(outcome, InvalidArgument, &["model"]);
    }
    fs::write(&file, &good)?;
    let weights = open()?;
    fs::write(&file, &good[..good.len() - 1])?;
    expect_error(
        weights.get((2, 3), "w"),
        InvalidArgument,
        &["cannot read w"],
    );
    Ok(())
}
