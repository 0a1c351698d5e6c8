//! Stores and loads of device memory, on a GPU where there is one and on the stand-in elsewhere.
//!
//! Tests in a module called `stand_in` need its controls. On a GPU each says that it was left out.
#![cfg(test)]
#![allow(unsafe_code)]

/// The stand-in's controls. With a real driver, the test ends here.
macro_rules! controls {
    ($driver:expr) => {{
        let Some(controls) = $driver.stand_in() else {
            return crate::rig::left_out("it needs the stand-in's controls");
        };
        controls
    }};
}

#[path = "../common/mod.rs"]
mod common;
mod deadlines;
mod direct;
mod drivers;
mod failures;
mod layouts;
mod ordering;
mod pool;
mod rig;
