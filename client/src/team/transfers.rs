//! A PE's puts and gets.

use std::collections::VecDeque;

use bytes::Bytes;
use npud_proto::MAX_INLINE_BYTES;

use super::Team;
use crate::{Element, Error, Reason, Result, Signal, Source, Symmetric, Transfer};

impl Team {
    /// Copies `src` to the start of `dst` on `pe`.
    pub async fn put<T: Element>(
        &self,
        pe: u32,
        dst: Symmetric<T>,
        src: impl Into<Source<'_, T>>,
    ) -> Result<()> {
        self.put_nbi(pe, dst, src).await?;
        self.quiet().await
    }

    /// A host source is copied before this returns. A device source must not change until a quiet.
    pub async fn put_nbi<T: Element>(
        &self,
        pe: u32,
        dst: Symmetric<T>,
        src: impl Into<Source<'_, T>>,
    ) -> Result<()> {
        match self.transfer(pe, dst, src.into())? {
            large if large.data.len() > MAX_INLINE_BYTES => {
                self.stream.write(large.dst, large.data).await
            }
            transfer => self.stream.copy(&[transfer]).await,
        }
    }

    /// Puts, and then raises `signal`. A PE that sees the signal also sees the data.
    pub async fn put_signal<T: Element>(
        &self,
        pe: u32,
        dst: Symmetric<T>,
        src: impl Into<Source<'_, T>>,
        signal: Signal<'_>,
    ) -> Result<()> {
        self.put_signal_nbi(pe, dst, src, signal).await?;
        self.quiet().await
    }

    pub async fn put_signal_nbi<T: Element>(
        &self,
        pe: u32,
        dst: Symmetric<T>,
        src: impl Into<Source<'_, T>>,
        signal: Signal<'_>,
    ) -> Result<()> {
        let transfer = self.transfer(pe, dst, src.into())?;
        if transfer.data.len() <= MAX_INLINE_BYTES {
            return self.stream.put_signal(&[transfer], signal).await;
        }
        // This put takes several commands, so check the signal before the first is queued.
        self.check_signal(&transfer, signal)?;
        drop(self.stream.read(signal.word, 4).await?);
        self.stream.write(transfer.dst, transfer.data).await?;
        self.stream.signal(signal).await
    }

    fn check_signal(
        &self,
        Transfer { dst, size, .. }: &Transfer<'_>,
        signal: Signal<'_>,
    ) -> Result<()> {
        let word = signal.word;
        let word_pe = if word.handle.id == self.heap.handle() {
            Some(self.pe)
        } else {
            word.pe.filter(|_| word.handle.id == self.handle.id)
        };
        if word_pe == dst.pe
            && word.offset < dst.offset + size
            && dst.offset < word.offset.saturating_add(4)
        {
            let message = "the signal word overlaps the put's destination";
            return Err(Error::new(Reason::Overlap, message));
        }
        if !word.offset.is_multiple_of(4) {
            let message = "a signal word must be 4-byte aligned";
            return Err(Error::new(Reason::MisalignedWord, message));
        }
        if !signal.request_id.is_empty() {
            let message = format!(
                "a request id covers one command, and so at most {MAX_INLINE_BYTES} bytes from the host"
            );
            return Err(Error::new(Reason::OverLimit, message));
        }
        Ok(())
    }

    fn transfer<'a, T: Element>(
        &'a self,
        pe: u32,
        dst: Symmetric<T>,
        src: Source<'a, T>,
    ) -> Result<Transfer<'a>> {
        let to = self.at(pe, dst);
        let transfer = match src {
            Source::Host(elements) => {
                Transfer::from_host(to, Bytes::copy_from_slice(bytemuck::cast_slice(elements)))
            }
            Source::Heap(array) => Transfer::new(to, self.at(self.pe, array), array.size_bytes()),
            Source::Device(from, len) => {
                Transfer::new(to, from, len.saturating_mul(Symmetric::<T>::ELEMENT_BYTES))
            }
        };
        Error::check_bounds(0, transfer.size, dst.size_bytes())?;
        Ok(transfer)
    }

    /// Reads `src` on `pe` into host memory.
    pub async fn get<T: Element>(&self, pe: u32, src: Symmetric<T>) -> Result<Vec<T>> {
        let mut elements = Vec::with_capacity(usize::try_from(src.len()).unwrap_or_default());
        let (mut offsets, mut reads) =
            ((0..src.size_bytes()).step_by(MAX_INLINE_BYTES), VecDeque::new());
        loop {
            for offset in offsets.by_ref().take(2 - reads.len()) {
                let size = (src.size_bytes() - offset).min(MAX_INLINE_BYTES as u64);
                reads.push_back(self.stream.read(self.at(pe, src).advanced(offset), size).await?);
            }
            let Some(read) = reads.pop_front() else { return Ok(elements) };
            elements.extend(bytemuck::pod_collect_to_vec::<u8, T>(&read.await?));
        }
    }

    /// Copies `src` on `pe` to the start of `dst` in this PE's own heap.
    pub async fn get_into<T: Element>(
        &self,
        dst: Symmetric<T>,
        pe: u32,
        src: Symmetric<T>,
    ) -> Result<()> {
        self.get_into_nbi(dst, pe, src).await?;
        self.quiet().await
    }

    pub async fn get_into_nbi<T: Element>(
        &self,
        dst: Symmetric<T>,
        pe: u32,
        src: Symmetric<T>,
    ) -> Result<()> {
        self.put_nbi(self.pe, dst, Source::Device(self.at(pe, src), src.len())).await
    }
}
