from eagle3pipe.manage.export_formats import SglangFormat  # noqa: F401  MOVED
