
/* net_create takes the first GPU that OpenCL lists or, if there is none, its first device. This
 * takes `device` instead, which is a cl_device_id, unless it is NULL. If `cache_file` is not NULL,
 * the kernels that the driver builds are kept in that file, and later calls start faster. */
struct _cl_device_id;
int net_create_on(net_t **instance, struct _cl_device_id *device, const char *cache_file);

/* The name of the device that runs the instance, which owns the text. */
const char *net_device_name(const net_t *instance);

/* What the driver said about this thread's last NET_ERROR_DEVICE or NET_ERROR_MEMORY. */
const char *net_error_details(void);
