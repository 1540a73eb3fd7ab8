//! The parameter shapes of two well-known models, in the order of their forward pass.

use nccl::DataType;
use nccl_train::Parameter;

fn model(shapes: Vec<Vec<usize>>, published_size: usize) -> Vec<Parameter> {
    let describe =
        |(index, shape): (_, &Vec<_>)| Parameter::new(format!("p{index}"), shape, DataType::F32);
    let model = Vec::from_iter(shapes.iter().enumerate().map(describe));
    assert_eq!(
        model.iter().map(Parameter::len).sum::<usize>(),
        published_size
    );
    model
}

pub fn resnet50() -> Vec<Parameter> {
    let normalised = |to, from, side| [vec![to, from, side, side], vec![to], vec![to]];
    let (mut shapes, mut channels) = (Vec::from(normalised(64, 3, 7)), 64);
    for (width, blocks) in [(64, 3), (128, 4), (256, 6), (512, 3)] {
        for block in 0..blocks {
            shapes.extend(normalised(width, channels, 1));
            shapes.extend(normalised(width, width, 3));
            shapes.extend(normalised(4 * width, width, 1));
            if block == 0 {
                shapes.extend(normalised(4 * width, channels, 1));
            }
            channels = 4 * width;
        }
    }
    shapes.extend([vec![1000, channels], vec![1000]]);
    model(shapes, 25_557_032)
}

pub fn gpt2() -> Vec<Parameter> {
    const WIDTH: usize = 768;
    let norm = || [vec![WIDTH], vec![WIDTH]];
    let linear = |from, to| [vec![from * WIDTH, to * WIDTH], vec![to * WIDTH]];
    let mut shapes = vec![vec![50_257, WIDTH], vec![1024, WIDTH]];
    for _ in 0..12 {
        let block = [
            norm(),
            linear(1, 3),
            linear(1, 1),
            norm(),
            linear(1, 4),
            linear(4, 1),
        ];
        shapes.extend(block.into_iter().flatten());
    }
    shapes.extend(norm());
    model(shapes, 124_439_808)
}
