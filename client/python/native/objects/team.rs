//! Teams. Only the Python code knows the element types, so this module works with bytes.

use npud_client::Symmetric;
use pyo3::prelude::*;

use crate::convert::command::{Signal, Source};
use crate::convert::names::Seconds;
use crate::convert::output::Outcome;
use crate::convert::span::Span;
use crate::error::{Failure, Result};
use crate::objects::buffer::Buffer;
use crate::objects::stream::Stream;
use crate::runtime::call::Call;
use crate::runtime::session::{Session, Slot};

#[pyclass(frozen, module = "npud._native")]
pub struct Block(Symmetric<u8>);

#[pymethods]
impl Block {
    #[getter]
    fn offset(&self) -> u64 {
        self.0.offset()
    }

    #[getter]
    fn size(&self) -> u64 {
        self.0.len()
    }

    fn slice(&self, start: u64, end: u64) -> Result<Self> {
        if start > end || end > self.0.len() {
            return Err(Failure::invalid("the slice passes the end of its array"));
        }
        Ok(Self(self.0.slice(start..end)))
    }
}

/// A view of one PE, perhaps with another stream or a timeout. All views of a PE share the slot.
#[pyclass(frozen, module = "npud._native")]
pub struct Team {
    pub slot: Slot<npud_client::Team>,
    stream: Option<Slot<npud_client::Stream>>,
    timeout: Option<Seconds>,
}

impl Team {
    pub fn new(session: &Session, team: npud_client::Team) -> Self {
        Self { slot: session.slot("team", team), stream: None, timeout: None }
    }

    pub fn get(&self) -> Result<npud_client::Team> {
        let mut team = self.slot.get()?;
        if let Some(stream) = &self.stream {
            team = team.on_stream(&stream.get()?);
        }
        if let Some(Seconds(timeout)) = self.timeout {
            team = team.with_timeout(timeout);
        }
        Ok(team)
    }

    fn call<F, R>(&self, work: impl FnOnce(npud_client::Team) -> F) -> Result<Call>
    where
        F: Future<Output = Result<R>> + Send + 'static,
        R: Outcome,
    {
        let team = self.get()?;
        let Some(stream) = &self.stream else { return self.slot.call(|_| work(team)) };
        let work = stream.while_open(work(team))?;
        self.slot.call(|_| work)
    }
}

#[pymethods]
impl Team {
    fn view(&self, stream: Option<&Stream>, timeout: Option<Seconds>) -> Result<Self> {
        self.slot.get()?;
        Ok(Self { slot: self.slot.clone(), stream: stream.map(|it| it.0.clone()), timeout })
    }

    fn heap(&self) -> Result<Buffer> {
        Ok(Buffer::new(&self.slot.session()?, self.get()?.heap().clone()))
    }

    fn stream(&self) -> Result<Stream> {
        Ok(Stream(self.slot.session()?.slot("stream", self.get()?.stream().clone())))
    }

    fn allocate(&self, size: u64, alignment: u64) -> Result<Call> {
        self.call(async move |team| Ok(Block(team.allocate_aligned(size, alignment).await?)))
    }

    fn free(&self, block: &Block) -> Result<Call> {
        let block = block.0;
        self.call(async move |team| Ok(team.free(block).await?))
    }

    fn barrier(&self) -> Result<Call> {
        self.call(async |team| Ok(team.barrier().await?))
    }

    fn barrier_nbi(&self) -> Result<Call> {
        self.call(async |team| Ok(team.barrier_nbi().await?))
    }

    fn fence(&self) -> Result<Call> {
        self.call(async |team| Ok(team.fence().await?))
    }

    fn put_nbi(&self, pe: u32, dst: &Block, src: Source, signal: Option<Signal>) -> Result<Call> {
        let dst = dst.0;
        self.call(async move |team| {
            let src = match &src {
                Source::Device(src, size) => npud_client::Source::Device(src.address(), *size),
                Source::Host(data) => npud_client::Source::Host(data.as_ref()),
            };
            Ok(match &signal {
                Some(signal) => team.put_signal_nbi(pe, dst, src, signal.get()).await,
                None => team.put_nbi(pe, dst, src).await,
            }?)
        })
    }

    #[pyo3(name = "get")]
    fn read(&self, pe: u32, src: &Block) -> Result<Call> {
        let src = src.0;
        self.call(async move |team| Ok(Span::from(team.get(pe, src).await?)))
    }

    fn close(&self) -> Call {
        self.slot.discard()
    }
}
