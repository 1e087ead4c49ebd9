// dlib's and OpenCV's detectors behind a C interface, for benchmarks/detection.py.
// Frames are packed RGB. Each function returns the number of boxes found.

#include <dlib/image_processing/object_detector.h>
#include <dlib/image_processing/scan_fhog_pyramid.h>
#include <dlib/opencv/cv_image.h>

#include <opencv2/dpm.hpp>
#include <opencv2/objdetect.hpp>

// The ratio 14/15 makes ten levels an octave.
using Scanner = dlib::scan_fhog_pyramid<dlib::pyramid_down<15>>;

static dlib::object_detector<Scanner> dlib_template;
static cv::Ptr<cv::dpm::DPMDetector> opencv_cascade;

// Makes a filter of `rows` x `columns` cells, with `rank` separable filters in each channel.
// Its weights are random: they do not change the time, as long as nothing is found.
extern "C" void dlib_prepare(int rows, int columns, int rank) {
    Scanner scanner;
    scanner.set_padding(0);
    scanner.set_detection_window_size(8 * columns, 8 * rows);
    scanner.set_min_pyramid_layer_size(8 * columns, 8 * rows);
    const long height = scanner.get_fhog_window_height(), width = scanner.get_fhog_window_width();
    dlib::matrix<double, 0, 1> weights(scanner.get_num_dimensions() + 1);
    for (long channel = 0; channel < 31; ++channel) {
        const dlib::matrix<double> plane = dlib::gaussian_randm(height, rank, 2 * channel) *
                                           dlib::gaussian_randm(rank, width, 2 * channel + 1);
        std::copy(plane.begin(), plane.end(), weights.begin() + channel * plane.size());
    }
    weights(weights.size() - 1) = 1e9;  // the threshold
    dlib_template = dlib::object_detector<Scanner>(scanner, dlib::test_box_overlap(), weights);
}

extern "C" int dlib_detect(unsigned char* pixels, int height, int width) {
    cv::Mat frame(height, width, CV_8UC3, pixels);
    return dlib_template(dlib::cv_image<dlib::rgb_pixel>(frame)).size();
}

extern "C" int opencv_hog_detect(unsigned char* pixels, int height, int width) {
    cv::setNumThreads(1);
    cv::HOGDescriptor hog;
    hog.nlevels = 100;
    hog.setSVMDetector(cv::HOGDescriptor::getDefaultPeopleDetector());
    std::vector<cv::Rect> boxes;
    const cv::Mat frame(height, width, CV_8UC3, pixels);
    hog.detectMultiScale(frame, boxes, 0, cv::Size(8, 8), cv::Size(), std::pow(2, 0.1));
    return boxes.size();
}

extern "C" void opencv_dpm_prepare(const char* model) {
    cv::setNumThreads(1);
    opencv_cascade = cv::dpm::DPMDetector::create({model});
}

extern "C" int opencv_dpm_detect(unsigned char* pixels, int height, int width) {
    cv::Mat frame = cv::Mat(height, width, CV_8UC3, pixels).clone();  // detect overwrites it
    std::vector<cv::dpm::DPMDetector::ObjectDetection> boxes;
    opencv_cascade->detect(frame, boxes);
    return boxes.size();
}
