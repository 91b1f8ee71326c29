/* Functions that torch_npu must find, and that have nothing to do here.
 *
 * No header is included: they ignore their arguments, so one signature serves them all.
 */
_Noreturn void give_up(const char *format, ...);

#define SUCCEEDS(name) int name(void) { return 0; }
#define UNUSED(name) int name(void) { give_up("%s is not implemented", #name); }

/* Settings. */
SUCCEEDS(aclSetCompileopt) SUCCEEDS(aclrtCtxSetSysParamOpt) SUCCEEDS(aclrtSetDeviceSatMode)
SUCCEEDS(aclrtSetOpExecuteTimeOut) SUCCEEDS(aclrtSetOpWaitTimeout)
SUCCEEDS(aclrtSetStreamFailureMode) SUCCEEDS(aclrtSetStreamOverflowSwitch)
SUCCEEDS(aclrtDeviceEnablePeerAccess) SUCCEEDS(HcclSetConfig) SUCCEEDS(HcclGetCommConfigCapability)
SUCCEEDS(MsprofRegisterCallback)

/* Descriptions for the older operator interface. */
SUCCEEDS(aclSetTensorDescName) SUCCEEDS(aclSetTensorFormat) SUCCEEDS(aclSetTensorPlaceMent)
SUCCEEDS(aclSetTensorShape) SUCCEEDS(aclopSetAttrBool) SUCCEEDS(aclopSetAttrDataType)
SUCCEEDS(aclopSetAttrFloat) SUCCEEDS(aclopSetAttrInt) SUCCEEDS(aclopSetAttrListBool)
SUCCEEDS(aclopSetAttrListFloat) SUCCEEDS(aclopSetAttrListInt) SUCCEEDS(aclopSetAttrListListInt)
SUCCEEDS(aclopSetAttrString)

/* Clean-up. Queued work may still use what these would free. */
SUCCEEDS(aclFinalize) SUCCEEDS(aclDestroyDataBuffer) SUCCEEDS(aclDestroyTensorDesc)
SUCCEEDS(aclopDestroyAttr) SUCCEEDS(aclrtDestroyEvent) SUCCEEDS(aclrtDestroyStream)
SUCCEEDS(aclrtDestroyStreamForce) SUCCEEDS(HcclCommDestroy)

/* The wheel links against these, but no check reaches them. */
UNUSED(aclGetTensorDescDimV2) UNUSED(aclGetTensorDescFormat) UNUSED(aclGetTensorDescNumDims)
UNUSED(aclGetTensorDescType) UNUSED(aclmdlFinalizeDump) UNUSED(aclmdlInitDump) UNUSED(aclmdlSetDump)
UNUSED(aclrtBinaryGetFunction) UNUSED(aclrtBinaryLoadFromData) UNUSED(aclrtDeviceGetBareTgid)
UNUSED(aclrtFreePhysical) UNUSED(aclrtGetFunctionAddr) UNUSED(aclrtMallocPhysical)
UNUSED(aclrtMapMem) UNUSED(aclrtMemExportToShareableHandle)
UNUSED(aclrtMemImportFromShareableHandle) UNUSED(aclrtMemSetPidToShareableHandle)
UNUSED(aclrtProcessReport) UNUSED(aclrtReleaseMemAddress) UNUSED(aclrtReserveMemAddress)
UNUSED(aclrtResetEvent) UNUSED(aclrtUnmapMem) UNUSED(rtDevBinaryRegister) UNUSED(rtFunctionRegister)
UNUSED(rtGetC2cCtrlAddr) UNUSED(rtKernelLaunch) UNUSED(MsprofGetHashId)
UNUSED(MsprofReportAdditionalInfo) UNUSED(MsprofReportApi) UNUSED(MsprofReportCompactInfo)
UNUSED(MsprofSysCycleTime) UNUSED(HcclCommInitAll)
