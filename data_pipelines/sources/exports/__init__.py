"""The formats in which annotation tools save shapes: Pascal VOC, LabelMe, CVAT's XML and Label Studio's JSON."""
