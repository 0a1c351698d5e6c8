//! Where the bytes of a Python object are: a torch tensor, a NumPy array, any other buffer, or an
//! array on a CUDA device.
#![allow(unsafe_code)]

use std::{
    fmt::Display,
    ptr::{self, NonNull},
    slice,
    sync::Arc,
};

use pyo3::{
    buffer::{ElementType, PyUntypedBuffer},
    exceptions::PyException,
    prelude::*,
    types::{PyDict, PyMemoryView},
};

use crate::{
    cuda::{Cuda, INTERFACE},
    error::{InputError, type_name},
};

/// One dimension of a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Axis {
    pub(crate) len: usize,
    /// In bytes.
    pub(crate) stride: isize,
}

/// A strided array, which stays allocated while this lives.
pub(crate) struct Tensor {
    /// Of the first element.
    pub(crate) address: usize,
    pub(crate) axes: Vec<Axis>,
    pub(crate) item_bytes: usize,
    pub(crate) writable: bool,
    pub(crate) element: Element,
    /// `None` in host memory.
    pub(crate) cuda: Option<Cuda>,
    owner: Owner,
}

/// As much of an element's type as it takes to read tokens.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Element {
    Integer { signed: bool, big_endian: bool },
    Other,
}

enum Owner {
    Buffer { _export: PyUntypedBuffer },
    Storage(Arc<Py<PyAny>>),
}

impl Tensor {
    /// `what` names the object in an error.
    pub(crate) fn of(object: &Bound<'_, PyAny>, what: impl Display) -> PyResult<Self> {
        Self::find(object, &what)?.ok_or_else(|| {
            InputError::new_err(format!(
                "{what} is of type {}; give a buffer, a NumPy array or a torch tensor",
                type_name(object)
            ))
        })
    }

    /// `None` for an object of another type.
    pub(crate) fn find(object: &Bound<'_, PyAny>, what: impl Display) -> PyResult<Option<Self>> {
        let py = object.py();
        let described = match PyUntypedBuffer::get(object) {
            Ok(buffer) => Self::of_buffer(buffer),
            Err(_) if object.hasattr("untyped_storage")? => Self::of_torch(object),
            Err(_) if object.hasattr("__array_interface__")? => Self::of_array(object),
            Err(_) if object.hasattr(INTERFACE)? => Self::of_interface(object),
            // ctypes leaves out the strides, and a memoryview fills them in.
            Err(_) => match PyMemoryView::from(object) {
                Ok(view) => PyUntypedBuffer::get(&view).and_then(Self::of_buffer),
                Err(_) => return Ok(None),
            },
        };
        described.map(Some).map_err(|error| match error.is_instance_of::<PyException>(py) {
            true => InputError::new_err(format!("{what}: {}", error.value(py))),
            false => error,
        })
    }

    fn of_buffer(buffer: PyUntypedBuffer) -> PyResult<Self> {
        let format = buffer.format().to_bytes();
        // Field names stand between colons.
        let has_objects = format.split(|&c| c == b':').step_by(2).any(|part| part.contains(&b'O'));
        if has_objects || buffer.suboffsets().is_some() {
            return Err(InputError::new_err("it holds pointers; give an array of numbers"));
        }
        let big_endian = matches!(format.first(), Some(b'>' | b'!'));
        let element = match ElementType::from_format(buffer.format()) {
            ElementType::SignedInteger { .. } => Element::Integer { signed: true, big_endian },
            ElementType::UnsignedInteger { .. } => Element::Integer { signed: false, big_endian },
            _ => Element::Other,
        };
        let axes = buffer.shape().iter().zip(buffer.strides());
        Ok(Self {
            address: buffer.buf_ptr().expose_provenance(),
            axes: axes.map(|(&len, &stride)| Axis { len, stride }).collect(),
            item_bytes: buffer.item_size(),
            writable: !buffer.readonly(),
            element,
            cuda: None,
            owner: Owner::Buffer { _export: buffer },
        })
    }

    /// NumPy exports no buffer of a type that was added to it, such as bfloat16.
    fn of_array(array: &Bound<'_, PyAny>) -> PyResult<Self> {
        if array.getattr("ndim")?.eq(0)? {
            return Err(InputError::new_err("it is a single number; give an array"));
        }
        let unsigned = format!("u{}", array.getattr("itemsize")?);
        let buffer = PyUntypedBuffer::get(&array.call_method1("view", (unsigned,))?)?;
        Ok(Self { element: Element::Other, ..Self::of_buffer(buffer)? })
    }

    fn of_interface(array: &Bound<'_, PyAny>) -> PyResult<Self> {
        let interface = array.getattr(INTERFACE)?.cast_into::<PyDict>()?;
        let optional = |key| PyResult::Ok(interface.get_item(key)?.filter(|it| !it.is_none()));
        let needed = |key| {
            optional(key)?
                .ok_or_else(|| InputError::new_err(format!("its {INTERFACE} has no {key}")))
        };
        if optional("mask")?.is_some() {
            return Err(InputError::new_err("it has a mask; give a plain array"));
        }
        // Such as `<f2`: the byte order, the kind and the bytes.
        let kind: String = needed("typestr")?.extract()?;
        let Some(item_bytes @ 1..) = kind.get(2..).and_then(|bytes| bytes.parse().ok()) else {
            return Err(InputError::new_err(format!("it holds {kind}; give an array of numbers")));
        };
        let shape: Vec<usize> = needed("shape")?.extract()?;
        let dense = |axis: usize| {
            let bytes = shape[axis + 1..].iter().copied().fold(item_bytes, usize::saturating_mul);
            isize::try_from(bytes).unwrap_or(isize::MAX)
        };
        let strides: Vec<isize> = match optional("strides")? {
            Some(strides) => strides.extract()?,
            None => (0..shape.len()).map(dense).collect(),
        };
        let (address, read_only): (usize, bool) = needed("data")?.extract()?;
        let whole = strides.len() == shape.len();
        let tensor = Self {
            address,
            axes: shape
                .into_iter()
                .zip(strides)
                .map(|(len, stride)| Axis { len, stride })
                .collect(),
            item_bytes,
            writable: !read_only,
            element: Element::Other,
            cuda: Some(Cuda::of(array)?),
            owner: Owner::Storage(array.clone().unbind().into()),
        };
        let end = address.saturating_add(tensor.len().saturating_mul(item_bytes));
        match whole && isize::try_from(end).is_ok() {
            true => Ok(tensor),
            false => Err(InputError::new_err(format!("its {INTERFACE} describes no array"))),
        }
    }

    fn of_torch(tensor: &Bound<'_, PyAny>) -> PyResult<Self> {
        let is = |name| tensor.getattr(name)?.is_truthy();
        let cuda = is("is_cuda")?.then(|| Cuda::of(tensor)).transpose()?;
        if cuda.is_none() && !is("is_cpu")? {
            return Err(InputError::new_err(format!(
                "it is on {}, and only tensors in host memory or on CUDA are supported; copy it \
                 with .cpu()",
                tensor.getattr("device")?
            )));
        }
        let storage = tensor.call_method0("untyped_storage")?;
        let number = |of: &Bound<'_, PyAny>, name: &str| of.call_method0(name)?.extract::<usize>();
        let item_bytes = number(tensor, "element_size")?;
        let shape: Vec<usize> = tensor.getattr("shape")?.extract()?;
        let strides: Vec<isize> = tensor.call_method0("stride")?.extract()?;
        let axis = |(len, stride): (usize, isize)| Axis {
            len,
            stride: stride.saturating_mul(item_bytes as isize),
        };
        let dtype = dtype(tensor)?;
        let element = match dtype.trim_end_matches(char::is_numeric) {
            kind @ ("int" | "uint") => {
                Element::Integer { signed: kind == "int", big_endian: false }
            }
            _ => Element::Other,
        };
        let start = number(&storage, "data_ptr")?;
        let end = start + number(&storage, "nbytes")?;
        let tensor = Self {
            address: number(tensor, "data_ptr")?,
            axes: shape.into_iter().zip(strides).map(axis).collect(),
            item_bytes,
            writable: true,
            element,
            cuda,
            owner: Owner::Storage(storage.unbind().into()),
        };
        let inside = start != 0 && tensor.address.saturating_add(tensor.extent()) <= end;
        match inside || tensor.len() == 0 {
            true => Ok(tensor),
            false => Err(InputError::new_err("its storage has been freed or shrunk")),
        }
    }

    /// `None` in host memory.
    pub(crate) fn device(&self) -> Option<u32> {
        self.cuda.map(|cuda| cuda.device)
    }

    /// What keeps a torch tensor or an array on a device allocated.
    pub(crate) fn storage(&self) -> Option<Arc<Py<PyAny>>> {
        match &self.owner {
            Owner::Buffer { .. } => None,
            Owner::Storage(storage) => Some(storage.clone()),
        }
    }

    /// The number of elements.
    pub(crate) fn len(&self) -> usize {
        self.axes.iter().fold(1, |len, axis| len.saturating_mul(axis.len))
    }

    /// From the first element to the end of the last, if no stride is negative.
    pub(crate) fn extent(&self) -> usize {
        let reach = |axis: &Axis| axis.len.saturating_sub(1).saturating_mul(axis.stride as usize);
        self.axes.iter().map(reach).fold(self.item_bytes, usize::saturating_add)
    }

    /// All of its bytes, if they lie in C order with no gaps.
    pub(crate) fn contiguous(&self) -> Option<NonNull<[u8]>> {
        if self.len() == 0 {
            return Some(NonNull::slice_from_raw_parts(NonNull::dangling(), 0));
        }
        let mut moving = self.axes.iter().rev().filter(|axis| axis.len > 1);
        let len = moving.try_fold(self.item_bytes, |inside, axis| {
            (axis.stride == inside as isize).then(|| inside * axis.len)
        })?;
        let start = NonNull::new(ptr::with_exposed_provenance_mut(self.address))?;
        Some(NonNull::slice_from_raw_parts(start, len))
    }

    /// The bytes of each element of a tensor in host memory with one axis.
    pub(crate) fn elements(&self) -> Option<impl Iterator<Item = &[u8]>> {
        let (&[Axis { len, stride }], None) = (&self.axes[..], self.cuda) else { return None };
        let first = ptr::with_exposed_provenance::<u8>(self.address);
        Some((0..len as isize).map(move |index| {
            // SAFETY: it is an element, which the owner keeps allocated. As with any call that
            // lets go of the GIL, the caller does not write what it has lent.
            unsafe { slice::from_raw_parts(first.offset(index * stride), self.item_bytes) }
        }))
    }

    /// As [`contiguous`](Self::contiguous), to read, if it is in host memory.
    pub(crate) fn bytes(&self) -> Option<&[u8]> {
        // SAFETY: as for `elements`.
        self.contiguous().filter(|_| self.cuda.is_none()).map(|bytes| unsafe { bytes.as_ref() })
    }
}

/// Refuses tensors that are not all in host memory, or all on one device.
pub(crate) fn check_one_place(tensors: &[Tensor], what: &str) -> kvrack::Result<()> {
    let place = |it: &Tensor| it.device().map_or("the host".into(), |it| format!("cuda:{it}"));
    match tensors.iter().position(|tensor| tensor.device() != tensors[0].device()) {
        None => Ok(()),
        Some(index) => Err(kvrack::Error::input(format!(
            "{what} {index} is on {}, and {what} 0 on {}; give all of them in one place",
            place(&tensors[index]),
            place(&tensors[0])
        ))),
    }
}

/// The name that torch and NumPy both give to the type of an array's elements.
pub(crate) fn dtype(array: &Bound<'_, PyAny>) -> PyResult<String> {
    let dtype = array.getattr("dtype")?.str()?;
    Ok(dtype.to_str()?.trim_start_matches("torch.").to_owned())
}
