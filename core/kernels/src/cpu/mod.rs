pub(crate) struct Cpu;
impl Cpu {
    pub(crate) fn open(
        _threads: usize,
    ) -> crate::Result<std::sync::Arc<dyn crate::backend::Backend>> {
        Err(crate::Error::Device("this build has no CPU back end".into()))
    }
}
