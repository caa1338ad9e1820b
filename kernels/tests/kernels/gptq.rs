//! The panels of GPTQ, against the equations that define them.

use cubecl::{ir::IntKind, std::tensor::TensorHandle};
use cubequant::{Host, device, reference, testing};
use rstest_reuse::apply;

use crate::{
    backend::{Backend, devices, read, upload},
    data::{Input, layout},
};

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>() as f32
}

fn square(size: usize, value: impl Fn(usize, usize) -> f32) -> Vec<f32> {
    (0..size * size).map(|at| value(at / size, at % size)).collect()
}

#[apply(devices)]
fn a_panel_s_factor_gives_back_the_damped_matrix(backend: Backend) {
    let client = &backend.client();
    for size in [1, 37, 128] {
        let tokens = testing::random(1, size * 200);
        let column = |index: usize| &tokens[200 * index..][..200];
        let matrix = square(size, |row, col| dot(column(row), column(col)) / 200.0);
        let input = upload(client, &Input::new(matrix.clone(), &[size, size]));
        let both = read(client, &device::factor_panel(client, &input, 0.25).unwrap());
        let lower = square(size, |row, col| both[col * 2 * size + row]);
        let row = |index: usize| &lower[index * size..][..size];
        let identity = square(size, |row, col| f32::from(row == col));

        assert!((0..size).all(|at| row(at)[at + 1..].iter().all(|&value| value == 0.0)));
        let damped = Vec::from_iter(matrix.iter().zip(&identity).map(|(a, one)| a + 0.25 * one));
        testing::compare_within(&square(size, |a, b| dot(row(a), row(b))), &damped, |_| 1e-5)
            .unwrap();
        let product =
            |a: usize, b: usize| dot(&both[(2 * a + 1) * size..], &both[2 * b * size..][..size]);
        testing::compare_within(&square(size, product), &identity, |_| 1e-5).unwrap();
    }
    let indefinite = upload(client, &Input::new(vec![4.0, 4.0, 4.0, 1.0], &[2, 2]));
    let both = read(client, &device::factor_panel(client, &indefinite, 0.01).unwrap());
    assert!(both[0] > 2.0 && both[5] == 0.0, "{both:?}");
}

#[apply(devices)]
fn each_column_of_a_panel_makes_up_for_the_later_ones(backend: Backend) {
    let (client, [first_row, rows, cols, width]) = (&backend.client(), [3, 70, 300, 45]);
    let layout = layout("uint4-g32", &[first_row + rows, cols]);
    let mut weight = testing::random(2, (first_row + rows) * cols);
    let grid = Host::new().quantize(&weight, &layout, None).unwrap();
    let columns = Vec::from_iter((0..width as u32).map(|at| at * 77 % cols as u32));
    let place = |at: usize| (first_row + at / width) * cols + columns[at % width] as usize;
    let (values, terms) = (testing::random(3, rows * width), testing::random(4, rows * width));
    let couplings = testing::random(5, width * width);
    let upper = square(width, |row, col| match col.checked_sub(row) {
        Some(0) => 3.0 + row as f32 / 8.0,
        Some(_) => couplings[row * width + col] / 4.0,
        None => 0.0,
    });

    let floats = [&upper, &values, &terms]
        .map(|all| upload(client, &Input::new(all.clone(), &[all.len() / width, width])));
    let indices = device::upload_words(client, &columns);
    let indices = TensorHandle::new_contiguous([width], indices, IntKind::I32.into());
    let on_device = device::upload(client, &grid).unwrap();
    let both = device::round_panel(client, &on_device, first_row, &indices, floats.each_ref());
    let mut targets = read(client, &both.unwrap());
    let errors = targets.split_off(rows * width);

    targets.iter().enumerate().for_each(|(at, &target)| weight[place(at)] = target);
    let rounded = reference::fake_quantize(&weight, &layout, Some(&grid.into_words().1)).unwrap();
    let expected = Vec::from_iter((0..rows * width).map(|at| values[at] - rounded[place(at)]));
    testing::compare_within(&errors, &expected, |_| 1e-6).unwrap();
    let target = |at: usize| {
        let factors = &upper[at % width * (width + 1)..][..width - at % width];
        values[at] + (terms[at] + dot(&errors[at + 1..], &factors[1..])) / factors[0]
    };
    testing::compare_within(&targets, &Vec::from_iter((0..rows * width).map(target)), |_| 1e-5)
        .unwrap();
}
