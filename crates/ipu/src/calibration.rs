//! The constants that are fitted, and the errors that remain. `make fit-ipu` prints both.

use crate::{Accuracy, Layer};

/// Medians over rows of networks that the fit had not seen, in percent.
const CYCLES_ERROR: f64 = 4.5;
const MEMORY_ERROR: f64 = 13.7;

macro_rules! constants {
    ($($(#[$doc:meta])* $name:ident: $prior:literal => $fitted:literal,)*) => {
        /// What the description of the machine leaves open.
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub struct Constants {
            $($(#[$doc])* pub $name: f64,)*
        }

        impl Constants {
            /// Round guesses, which a fit starts from.
            pub const PRIOR: Self = Self { $($name: $prior),* };
            /// The result of the fit.
            pub const FITTED: Self = Self { $($name: $fitted),* };

            /// Each constant, with its name.
            pub fn named(&mut self) -> Vec<(&'static str, &mut f64)> {
                vec![$((stringify!($name), &mut self.$name)),*]
            }
        }
    };
}

constants! {
    /// The cycles to load the matrix unit with a block of weights, and to start and drain it.
    block_cycles: 150.0 => 107.0,
    /// How much longer the matrix unit takes where it slides a window, and so restarts on each line.
    window_factor: 1.0 => 1.57,
    /// The multiply-adds in a cycle without the matrix unit.
    plain_macs_per_cycle: 2.0 => 1.33,
    /// The bytes of operands that a tile receives in a cycle. Neighbours can share what they get.
    operand_bytes_per_cycle: 4.0 => 4.0,
    /// The cycles to add up or convert one partial sum.
    partial_cycles: 0.5 => 0.5,
    /// The cycles to rearrange a byte of an operand that is laid out for another pass.
    rearrange_cycles: 0.5 => 0.467,
    /// The cycles of a product's syncs, and of starting its vertices.
    product_cycles: 1500.0 => 2250.0,
    /// The temporary memory of a product, over that of its operands' and partial sums' pieces.
    temporary_factor: 1.0 => 1.07,
    /// The code of one kind of product on each tile that runs it.
    kernel_bytes: 2000.0 => 2620.0,
    /// The exchange code and vertex state of one product on each tile that runs it.
    product_bytes: 500.0 => 278.0,
}

/// The labels of an estimate with these layers.
pub(crate) fn accuracy(layers: &[Layer]) -> Vec<Accuracy> {
    let cycles = |layer: &Layer| layer.cycles.total() as f64;
    let covered: f64 = layers.iter().map(|layer| layer.calibrated_cycles as f64).sum();
    let covered = 100.0 * covered.abs() / layers.iter().map(cycles).sum::<f64>().max(1.0);
    let measured = |figure: &str, error: f64| Accuracy {
        figure: figure.to_owned(),
        median_error_percent: Some(error),
        label: format!(
            "{figure}: an estimate, with a median error of {error}% against the vendor's \
             simulator, on networks that were not fitted."
        ),
    };
    let rest = Accuracy {
        figure: "Whole models".to_owned(),
        median_error_percent: None,
        label: format!(
            "Totals for a whole model are uncalibrated estimates, as are other ops, half partials, \
             float32 convolutions, other types, proportions other than 0.6, the C600, transfers \
             and remedies. {covered:.0}% of the cycles here are calibrated."
        ),
    };
    vec![
        measured("The cycles of a matmul or convolution", CYCLES_ERROR),
        measured("The memory of a matmul or convolution", MEMORY_ERROR),
        rest,
    ]
}
