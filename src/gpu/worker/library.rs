//! Tables of functions from a library found at run time.
//!
//! cudarc supplies the types but not the calls. Its loader panics on a missing library or symbol and never tries
//! `libcufile.so.0`, and its results are Rust enums, which a newer driver's error codes would make undefined.
#![allow(unsafe_code)]

use std::error::Error as _;

use crate::base::error::{Errno, Error, Result};

#[derive(Clone, Copy)]
pub struct Library {
    name: &'static str,
    /// Never unloaded, so its functions stay valid.
    loaded: &'static libloading::Library,
}

impl Library {
    pub fn load(name: &'static str) -> Result<Self> {
        // SAFETY: NVIDIA's libraries ask nothing of the process that loads them.
        let loaded = unsafe { libloading::Library::new(name) }.map_err(|error| {
            let why = error.source().map_or_else(|| error.to_string(), ToString::to_string);
            Error::new(Errno::NODEV, format!("cannot load {name}: {}", why.trim_start_matches(&format!("{name}: "))))
        })?;
        Ok(Self { name, loaded: Box::leak(Box::new(loaded)) })
    }

    /// # Safety
    /// `F` must be the function's type.
    pub unsafe fn function<F: Copy>(self, symbol: &str) -> Result<F> {
        // SAFETY: the caller vouches for the type.
        let found = unsafe { self.loaded.get::<F>(symbol) };
        found
            .map(|function| *function)
            .map_err(|_| Error::new(Errno::NODEV, format!("{} is too old: it lacks {symbol}", self.name)))
    }
}

/// Declares a struct of C functions, with a `find` that fills it from a [`Library`].
macro_rules! functions {
    ($table:ident { $(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)* }) => {
        #[allow(non_snake_case)]
        #[derive(Clone, Copy)]
        struct $table {
            $($name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl $table {
            fn find(library: Library) -> Result<Self> {
                // SAFETY: the declarations follow NVIDIA's headers.
                unsafe { Ok(Self { $($name: library.function(stringify!($name))?,)* }) }
            }
        }
    };
}
pub(super) use functions;
